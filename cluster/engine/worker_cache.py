"""What an engine's workers hold between requests. The engine alone evicts, so every rank holds the same."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple

from seriatim.cluster.engine.executor.base import Executor
from seriatim.cluster.runtime.background import Background
from seriatim.workers.protocol.grammar import CompiledGrammar


class _Entry(NamedTuple):
    loading: asyncio.Task[None]
    size: int

    @property
    def failed(self) -> bool:
        task = self.loading
        return bool(task.cancelling() or task.cancelled() or (task.done() and task.exception()))


class WorkerCache:
    """A least-recently-used index of things that the workers have loaded.

    `max_bytes` is passed only while open requests need more.
    """

    def __init__(self, drop: Callable[[Sequence[str]], None], background: Background, max_bytes: int) -> None:
        self._drop = drop
        self._background = background
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # Least recently used first.
        self._pins: Counter[str] = Counter()
        self._size = 0

    def __contains__(self, key: str) -> bool:
        return key in self._entries and not self._entries[key].failed

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._entries if key in self)

    def is_pinned(self, key: str) -> bool:
        return key in self._pins

    def add(self, key: str, size: int, load: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The load outlives any request. Unless the key is pinned by its end, it may be evicted at once."""
        if failed := self._entries.pop(key, None):
            self._size -= failed.size
        self._entries[key] = entry = _Entry(self._background.start(load), size)
        self._size += size
        entry.loading.add_done_callback(lambda _: self._tidy([key]))
        return entry.loading

    @contextmanager
    def pinned(self, keys: Sequence[str]) -> Iterator[None]:
        """They need not have been added yet."""
        self._pins.update(keys)
        try:
            yield
        finally:
            for key in keys:
                self._pins[key] -= 1
                if not self._pins[key]:
                    del self._pins[key]
            self._tidy(keys)

    async def ready(self, key: str) -> None:
        """Wait until every rank has a pinned key, so that no step does. It raises what loading raised."""
        self._entries.move_to_end(key)
        await asyncio.shield(self._entries[key].loading)

    def _tidy(self, changed: Sequence[str]) -> None:
        dropped = []
        for key in list(self._entries) if self._size > self._max_bytes else changed:
            entry = self._entries.get(key)
            is_idle = entry and key not in self._pins and entry.loading.done()
            if entry and (entry.failed or self._size > self._max_bytes) and is_idle:
                self._size -= self._entries.pop(key).size
                dropped.append(key)
        if dropped:
            self._background.call(self._drop, dropped)


_GRAMMAR_BYTES = 512 << 20


class GrammarCache:
    """Which compiled grammars the workers hold."""

    def __init__(self, workers: Executor, background: Background, max_bytes: int = _GRAMMAR_BYTES) -> None:
        self._workers = workers
        self._cache = WorkerCache(workers.drop_grammars, background, max_bytes)

    def __contains__(self, key: str) -> bool:
        return key in self._cache

    def add(self, compiled: CompiledGrammar) -> None:
        """Hold it next, with no wait between, or it may be gone again."""
        if compiled.key not in self._cache:
            self._cache.add(compiled.key, compiled.loaded_bytes, self._workers.load_grammar(compiled))

    @asynccontextmanager
    async def held(self, key: str) -> AsyncIterator[None]:
        with self._cache.pinned([key]):
            await self._cache.ready(key)
            yield
