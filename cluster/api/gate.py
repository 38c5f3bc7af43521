"""How many requests an ingress replica has open, and whether it takes more."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from seriatim.cluster.errors import overloaded, shutting_down


class Gate:
    def __init__(self, max_open: int) -> None:
        self._max_open, self.num_requests, self._num_busy = max_open, 0, 0
        self.is_shut = False
        self._idle = asyncio.Event()
        self._idle.set()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """For a request's whole life, from before its body is read."""
        if self.is_shut:
            raise shutting_down()
        if self.num_requests >= self._max_open:
            raise overloaded(f"{self._max_open} requests are open already (see --max-open-requests)")
        self.num_requests += 1
        try:
            with self.busy():
                yield
        finally:
            self.num_requests -= 1

    @contextmanager
    def busy(self) -> Iterator[None]:
        """For any work that a drain should wait for."""
        self._num_busy += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._num_busy -= 1
            if not self._num_busy:
                self._idle.set()

    async def empties_within(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                while self._num_busy:
                    await self._idle.wait()
        except TimeoutError:
            return False
        return True
