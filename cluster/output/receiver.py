"""An ingress replica's end of its OrderedOutput actor."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from seriatim.cluster.background import Background
from seriatim.cluster.errors import RequestError, brief, output_actor_lost
from seriatim.cluster.log import logger
from seriatim.cluster.output.actor import OrderedOutput
from seriatim.cluster.output.chunk import Chunk

_RESTART_PAUSE_S = 0.2


@dataclass
class Inbox:
    """One request's chunks, in order. It holds no more than the request's own max_tokens allows."""

    actor: Any
    _chunks: list[Chunk] = field(default_factory=list)
    _error: RequestError | None = None
    _news: asyncio.Event = field(default_factory=asyncio.Event)

    def put(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._news.set()

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self._news.set()

    async def take(self) -> list[Chunk]:
        """Everything that has come. An error is raised only after the chunks before it are taken."""
        while not self._chunks:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        chunks, self._chunks = self._chunks, []
        return chunks


class Receiver:
    """One open call to the actor serves every request of the replica."""

    def __init__(self) -> None:
        self._inboxes: dict[str, Inbox] = {}
        self._actor = self._new_actor()
        self._background = Background()
        self._background.start(self._run())

    @asynccontextmanager
    async def open(self, request_id: str, num_choices: int) -> AsyncIterator[Inbox]:
        inbox = self._inboxes[request_id] = Inbox(self._actor)
        opening = self._background.start(self._open(inbox, request_id, num_choices))
        try:
            if error := await asyncio.shield(opening):
                raise error
            yield inbox
        finally:
            del self._inboxes[request_id]
            self._background.start(self._close(inbox, request_id, opening))

    @staticmethod
    async def _open(inbox: Inbox, request_id: str, num_choices: int) -> RequestError | None:
        try:
            await inbox.actor.open.remote(request_id, num_choices)
        except RayError as error:
            return output_actor_lost(error)
        return None

    @staticmethod
    async def _close(inbox: Inbox, request_id: str, opening: asyncio.Task[RequestError | None]) -> None:
        # An async actor may reorder calls, and a close that overtook its open would leak the id.
        await opening
        inbox.actor.close.remote(request_id)

    @staticmethod
    def _new_actor() -> Any:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor: Any = ray.remote(OrderedOutput)
        return actor.options(num_cpus=0, scheduling_strategy=here).remote()

    async def _run(self) -> None:
        while True:
            try:
                chunks, broken = await self._actor.take.remote()
            except RayError as error:
                logger.error("Replacing the output actor: %s", brief(error))
                for waiting in self._inboxes.values():
                    waiting.fail(output_actor_lost(error))
                self._actor = self._new_actor()
                await asyncio.sleep(_RESTART_PAUSE_S)
                continue
            for chunk in chunks:
                if inbox := self._inboxes.get(chunk.request_id):
                    inbox.put(chunk)
            for request_id, reason in broken.items():
                if inbox := self._inboxes.get(request_id):
                    inbox.fail(RequestError(f"the engine's output is inconsistent: {reason}", status=500))
