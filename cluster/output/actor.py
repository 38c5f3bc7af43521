"""The OrderedOutput actor: a thin shell round a ReorderBuffer. Each ingress replica has one."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from seriatim.cluster.output.reorder import IntegrityError, ReorderBuffer
from seriatim.cluster.protocol.chunk import AttemptId, Chunk, Chunks
from seriatim.cluster.runtime.local_calls import serve_calls
from seriatim.workers.garbage import collect_rarely


class News(NamedTuple):
    """What the actor has released since it was last asked."""

    chunks: list[Chunk]  # In order.
    broken: dict[AttemptId, str]  # Attempts whose chunks disagreed.
    num_reordered: int
    num_repeated: int


class OrderedOutput:
    """Takes chunks from engines in any order, and gives them to its ingress in order."""

    def __init__(self) -> None:
        self._buffer = ReorderBuffer()
        self._ready = Chunks()
        self._broken: dict[AttemptId, str] = {}
        self._news = asyncio.Event()

    async def listen(self, address: str) -> None:
        """Take calls over a channel too."""
        self._server = await serve_calls(self, address)
        collect_rarely()

    async def open(self, attempt: AttemptId, starts: Mapping[int, int]) -> None:
        self._buffer.open(attempt, starts)

    async def close(self, attempt: AttemptId) -> None:
        self._buffer.close(attempt)

    async def close_choice(self, attempt: AttemptId, choice: int) -> None:
        self._buffer.close_choice(attempt, choice)

    async def put(self, chunks: list[Chunk]) -> list[tuple[str, int, int]]:
        """Take one step's chunks, and return the request, attempt and choice of each that nobody wants."""
        unwanted = [(c.request_id, c.attempt, c.choice) for c in chunks if not self._buffer.wants(c)]
        for chunk in chunks:
            try:
                ready = self._buffer.put(chunk)
                while ready:
                    self._ready.append(ready)
                    ready = self._buffer.more_of(chunk)
            except IntegrityError as error:
                self._broken[chunk.attempt_id] = f"choice {chunk.choice}: {error}"
                self._buffer.close(chunk.attempt_id)
        if self._ready or self._broken:
            self._news.set()
        return unwanted

    async def take(self, wait_s: float) -> News:
        """Wait up to that long for any."""
        timer = asyncio.get_running_loop().call_later(wait_s, self._news.set)
        await self._news.wait()
        timer.cancel()
        self._news.clear()
        buffer = self._buffer
        news = News(self._ready, self._broken, buffer.num_reordered, buffer.num_repeated)
        buffer.num_reordered = buffer.num_repeated = 0
        self._ready = Chunks()
        self._broken = {}
        return news
