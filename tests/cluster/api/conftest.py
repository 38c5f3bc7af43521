import functools

import pytest

from tests.support.call_formats import FAMILY_DIALECTS
from tests.support.dialects import DIALECTS
from tests.support.in_process import InProcess, ScriptedSource


@pytest.fixture(scope="session")
def _speakers(checkpoint):
    @functools.cache
    def speaker(dialect, scripted):
        tokenizer, settings = (DIALECTS | FAMILY_DIALECTS)[dialect]
        source = ScriptedSource() if scripted else None
        return InProcess(checkpoint("llama", tokenizer), source, max_model_len=2048, **settings)

    return speaker


@pytest.fixture
def speaking(_speakers):
    """The routes over a model of a dialect: a scripted one, or one with random weights."""

    def fresh(dialect, scripted=True):
        if scripted:
            _speakers(dialect, scripted).source.__init__()
        return _speakers(dialect, scripted)

    return fresh
