"""How many requests an ingress replica has open, and whether it takes more."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from seriatim.cluster.api.common.quota import Quota
from seriatim.cluster.protocol.errors import overloaded, shutting_down


class ConcurrencyLimiter:
    def __init__(self, max_open: int, num_tenants: int) -> None:
        self._open = Quota(max_open, num_tenants)
        self._num_busy = 0
        self.is_shut = False
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def num_requests(self) -> int:
        return self._open.used

    @contextmanager
    def entered(self, tenant: str = "") -> Iterator[None]:
        """For a request's whole life, from before its body is read."""
        if self.is_shut:
            raise shutting_down()
        if not self._open.has_room(tenant):
            raise overloaded(f"{self.num_requests} requests are open already (see --max-open-requests)")
        self._open.add(tenant)
        try:
            with self.busy():
                yield
        finally:
            self._open.add(tenant, -1)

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
