import logging

import pytest

from seriatim.cluster.runtime.log import logger


@pytest.fixture
def lines(monkeypatch):
    """What is logged, as it is written."""
    seen = []
    formatter = logger.handlers[0].formatter
    handler = logging.Handler()
    handler.emit = lambda record: seen.append(formatter.format(record))
    monkeypatch.setattr(logger, "handlers", [handler])
    return seen
