"""Seriatim's logger, the same in every process. No line may hold a user's text."""

import logging
import os
import re
import sys
import traceback
import uuid
from contextvars import ContextVar

_request_id = ContextVar("request_id", default="")


def request_id() -> str:
    """Of the request that this task works for."""
    return _request_id.get()


def set_request_id(given: str) -> None:
    """Later lines of this task carry it. A client may have chosen it, so it is made safe for a log."""
    _request_id.set(re.sub(r"[^\w.:=/+-]", "_", given[:128], flags=re.ASCII) or uuid.uuid4().hex)


def frames_of(error: BaseException) -> str:
    """A traceback without the error's message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"


def withhold_error_text(record: logging.LogRecord) -> bool:
    """A filter for another library's logger."""
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_info = None
        record.exc_text = frames_of(error)
    return True


def _tag(record: logging.LogRecord) -> bool:
    record.tag = f"[{request_id()}] " if request_id() else ""
    return True


def _handler() -> logging.Handler:
    handler: logging.Handler = logging.StreamHandler()
    if path := os.environ.get("SERIATIM_LOG_FILE"):
        try:
            handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            print(f"seriatim: SERIATIM_LOG_FILE is not used: {error}", file=sys.stderr)
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(tag)s%(message)s", "%H:%M:%S"))
    return handler


logger = logging.getLogger("seriatim")
if not logger.handlers:
    logger.addFilter(_tag)
    logger.addHandler(_handler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
