"""Waiting for another process's answer, with deadlines that a pause of this process does not use up."""

import asyncio
import math
from collections.abc import Awaitable
from typing import Any


def beat_s(timeout_s: float) -> float:
    """How often to ask for a sign of life."""
    return min(1.0, timeout_s / 4)


def num_beats(seconds: float, timeout_s: float) -> int:
    return math.ceil(seconds / beat_s(timeout_s))


async def is_done_within(future: "asyncio.Future[Any]", seconds: float) -> bool:
    """The time is counted in beats. However long this process is held up, that takes only one of them."""
    for _ in range(num_beats(seconds, seconds)):
        if future.done() or (await asyncio.wait([future], timeout=beat_s(seconds)))[0]:
            return True
    return False


async def answer_to(call: Awaitable[Any]) -> Any:
    """If something else cancels the call, that is an error, and does not end the caller in silence."""
    try:
        return await call
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise ConnectionAbortedError("the call was cancelled") from None
