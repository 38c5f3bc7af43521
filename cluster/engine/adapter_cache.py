"""Which LoRA adapters an engine's workers hold in their host memory."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from seriatim.cluster.engine.executor.base import Executor
from seriatim.cluster.engine.worker_cache import WorkerCache
from seriatim.cluster.protocol.state import Adapter
from seriatim.cluster.runtime.background import Background


class AdapterCache:
    """Requests bring their adapters, so a new engine needs to be told of none.

    While requests use as many as it may hold, later ones wait in order, whichever adapter they have.
    """

    def __init__(self, workers: Executor, background: Background, most: int) -> None:
        self._workers = workers
        self._most = most
        self._cache = WorkerCache(workers.drop_adapters, background, most)
        self._in_use: Counter[str] = Counter()
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(self._cache)

    @asynccontextmanager
    async def held(self, adapter: Adapter) -> AsyncIterator[None]:
        key = adapter.key
        async with self._turn:
            while key not in self._in_use and len(self._in_use) >= self._most:
                self._released.clear()
                await self._released.wait()
            self._in_use[key] += 1
        try:
            with self._cache.pinned([key]):
                if key not in self._cache:
                    self._cache.add(key, 1, self._workers.load_adapter(adapter))
                await self._cache.ready(key)
                yield
        finally:
            self._in_use -= Counter([key])
            self._released.set()
