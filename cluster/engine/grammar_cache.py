"""Which grammars an engine's workers hold."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

from seriatim.cluster.engine.worker_cache import WorkerCache
from seriatim.cluster.runtime.background import Background
from seriatim.workers.protocol.grammar import CompiledGrammar

MAX_BYTES = 512 << 20


class Loader(Protocol):
    async def load_grammar(self, compiled: CompiledGrammar) -> None: ...

    def drop_grammars(self, keys: Sequence[str]) -> None: ...


class GrammarCache:
    def __init__(self, workers: Loader, background: Background, max_bytes: int = MAX_BYTES) -> None:
        self._workers, self._cache = workers, WorkerCache(workers.drop_grammars, background, max_bytes)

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
