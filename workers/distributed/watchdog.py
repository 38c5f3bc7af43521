"""Breaking a wait that would never end."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_POLL_S = 0.2


class Watchdog:
    """Calls `abort`, once and from a thread of its own, when `check` raises or a watched block overruns."""

    def __init__(self, check: Callable[[], None], abort: Callable[[], None]) -> None:
        self._check = check
        self._abort = abort
        self._watched: tuple[float, float] | None = None  # Since when, and for how long at most.
        self._failure: str | None = None
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def watching(self, timeout_s: float) -> Iterator[None]:
        """An abort lets the block go on with whatever its buffers held, so leaving it then is an error."""
        self.raise_if_aborted()
        self._watched = (time.monotonic(), timeout_s)
        try:
            yield
        finally:
            self._watched = None
            self.raise_if_aborted()

    def raise_if_aborted(self) -> None:
        if self._failure is not None:
            raise RuntimeError(f"the ranks' communicator was aborted: {self._failure}")

    def _watch(self) -> None:
        while self._failure is None:
            time.sleep(_POLL_S)
            if (watched := self._watched) and time.monotonic() - watched[0] > watched[1]:
                self._failure = f"the other ranks did not answer within {watched[1]:g} s"
            elif watched:
                try:
                    self._check()
                except Exception as error:
                    self._failure = str(error)
        self._abort()
