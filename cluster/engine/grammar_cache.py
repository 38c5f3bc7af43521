"""Which grammars an engine's workers hold."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from seriatim.cluster.background import Background
from seriatim.workers.grammar.compiled import CompiledGrammar

MAX_BYTES = 512 << 20  # Passed only while open requests need more.


class Loader(Protocol):
    async def load_grammar(self, compiled: CompiledGrammar) -> None: ...

    def drop_grammars(self, keys: Sequence[str]) -> None: ...


@dataclass
class _Entry:
    loading: asyncio.Task[None]
    size: int
    num_users: int = 0

    @property
    def failed(self) -> bool:
        return self.loading.done() and self.loading.exception() is not None


class GrammarCache:
    def __init__(self, workers: Loader, background: Background, max_bytes: int = MAX_BYTES) -> None:
        self._workers, self._background, self._max_bytes = workers, background, max_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # Least recently used first.
        self._size = 0

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def add(self, compiled: CompiledGrammar) -> None:
        """Hold it next, with no wait between, or it may be gone again."""
        if compiled.key not in self._entries:
            loading = self._background.start(self._workers.load_grammar(compiled))
            self._entries[compiled.key] = _Entry(loading, compiled.loaded_bytes)
            self._size += compiled.loaded_bytes

    @asynccontextmanager
    async def held(self, key: str) -> AsyncIterator[None]:
        """Entered once every rank has the grammar, so that no step waits for it."""
        entry = self._entries[key]
        self._entries.move_to_end(key)
        entry.num_users += 1
        try:
            await asyncio.shield(entry.loading)
            yield
        finally:
            entry.num_users -= 1
            if self._size > self._max_bytes or entry.failed:
                self._evict()

    def _evict(self) -> None:
        dropped = []
        for key, entry in list(self._entries.items()):
            if (
                not entry.num_users
                and entry.loading.done()
                and (entry.failed or self._size > self._max_bytes)
            ):
                self._size -= self._entries.pop(key).size
                dropped.append(key)
        if dropped:
            self._background.call(self._workers.drop_grammars, dropped)
