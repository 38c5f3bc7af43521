"""Limits on how much an ingress replica takes on, shared between API keys."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from seriatim.cluster.protocol.errors import overloaded, shutting_down


class ConcurrencyLimiter:
    """Counts open requests, and refuses new ones when there are too many or the server is stopping."""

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


class Quota:
    """A limit that API keys share.

    Half of it is set aside in equal parts, one for each key, and the rest goes to whoever comes first.
    """

    def __init__(self, limit: int, num_tenants: int) -> None:
        self.limit = limit
        self._own = limit // (2 * num_tenants) if num_tenants > 1 else 0
        self._shared = limit - self._own * num_tenants
        self._used: Counter[str] = Counter()

    @property
    def used(self) -> int:
        return self._used.total()

    def has_room(self, tenant: str, amount: int = 1) -> bool:
        wanted = self._used + Counter({tenant: amount})
        return (
            wanted[tenant] <= self._own or sum(max(0, n - self._own) for n in wanted.values()) <= self._shared
        )

    def add(self, tenant: str, amount: int = 1) -> None:
        """A negative amount gives it back."""
        self._used[tenant] += amount
