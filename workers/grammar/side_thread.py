"""Calling native code that cannot be interrupted, and leaving it behind if it takes too long."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue

_POLL_S = 0.05
_MOST_LEFT_BEHIND = 8

_Call = tuple[Callable[[], None], Future[None]]


class SideThread:
    """Runs calls under a time limit."""

    def __init__(self) -> None:
        self._current: tuple[threading.Thread, SimpleQueue[_Call | None]] | None = None
        self._left_behind: dict[object, Future[None]] = {}

    def run(self, owner: object, work: Callable[[], None], seconds: float) -> bool:
        """Whether it ended within so much processor time. An owner gets one overrun at a time."""
        self._left_behind = {each: call for each, call in self._left_behind.items() if not call.done()}
        if owner in self._left_behind or len(self._left_behind) >= _MOST_LEFT_BEHIND:
            return False
        self._current = thread, calls = self._current or _start(self)
        clock = time.pthread_getcpuclockid(thread.ident or 0)
        call = Future[None]()
        deadline = time.clock_gettime(clock) + seconds
        calls.put((work, call))
        while not wait([call], _POLL_S).done:
            if time.clock_gettime(clock) > deadline:
                with suppress(OSError):
                    os.sched_setscheduler(thread.native_id or 0, os.SCHED_IDLE, os.sched_param(0))
                calls.put(None)
                self._current = None
                self._left_behind[owner] = call
                return False
        call.result()
        return True


def _start(owner: SideThread) -> tuple[threading.Thread, SimpleQueue[_Call | None]]:
    """The thread ends with its owner."""

    def serve() -> None:
        for work, call in iter(calls.get, None):
            try:
                call.set_result(work())
            except Exception as error:
                call.set_exception(error)
            del work, call  # They refer to the owner.

    calls: SimpleQueue[_Call | None] = SimpleQueue()
    thread = threading.Thread(target=serve, name="masks", daemon=True)
    thread.start()
    weakref.finalize(owner, calls.put, None)
    return thread, calls
