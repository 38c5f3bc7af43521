"""The OrderedOutput actor: a thin shell round a ReorderBuffer. Each ingress replica has one."""

import asyncio

from seriatim.cluster.output.chunk import Chunk
from seriatim.cluster.output.reorder import IntegrityError, ReorderBuffer


class OrderedOutput:
    def __init__(self) -> None:
        self._buffer = ReorderBuffer()
        self._ready: list[Chunk] = []
        self._broken: dict[str, str] = {}
        self._news = asyncio.Event()

    async def open(self, request_id: str, num_choices: int) -> None:
        self._buffer.open(request_id, num_choices)

    async def close(self, request_id: str) -> None:
        self._buffer.close(request_id)

    async def close_choice(self, request_id: str, choice: int) -> None:
        self._buffer.close_choice(request_id, choice)

    async def put(self, chunks: list[Chunk]) -> list[tuple[str, int, int]]:
        """Take one step's chunks, and return the request, attempt and choice of each that nobody wants."""
        unwanted = [(c.request_id, c.attempt, c.choice) for c in chunks if not self._buffer.wants(c)]
        for chunk in chunks:
            try:
                if ready := self._buffer.put(chunk):
                    self._ready.append(ready)
            except IntegrityError as error:
                self._broken[chunk.request_id] = f"choice {chunk.choice}: {error}"
                self._buffer.close(chunk.request_id)
        if self._ready or self._broken:
            self._news.set()
        return unwanted

    async def take(self) -> tuple[list[Chunk], dict[str, str]]:
        """Wait for news, then hand over all of it: chunks in order, and requests whose chunks disagreed."""
        await self._news.wait()
        self._news.clear()
        news = self._ready, self._broken
        self._ready, self._broken = [], {}
        return news
