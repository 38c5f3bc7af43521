"""Lets a CPU worker's steps and its image encoder take turns on the cores.

The encoder runs at idle priority, because a step's threads meet hundreds of times a token, and on equal terms
would keep waiting for one that had lost its core. So it gets its time in whole pauses between steps.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAUSE_SHARE = 0.6  # Of the steps' own time.
_SHORTEST_TURN_S = 0.04  # Each change of turn costs both sides their caches.


class CoreSharing:
    """Pauses the steps while `num_others` is above zero."""

    def __init__(self) -> None:
        self.num_others = 0
        self._turn_s = 0.0
        self._ended = 0.0

    @contextmanager
    def taken(self) -> Iterator[None]:
        """For one step. Time in which the worker was idle anyway counts towards the pause."""
        if self.num_others and self._turn_s >= _SHORTEST_TURN_S:
            time.sleep(max(0, self._ended + _PAUSE_SHARE * self._turn_s - time.monotonic()))
            self._turn_s = 0
        started = time.monotonic()
        yield
        self._ended = time.monotonic()
        self._turn_s = self._turn_s + self._ended - started if self.num_others else 0
