"""An ingress replica's end of its OrderedOutput actor."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from seriatim.cluster.metrics.incidents import Incidents
from seriatim.cluster.output.actor import OrderedOutput
from seriatim.cluster.protocol.chunk import AttemptId, Chunk
from seriatim.cluster.protocol.errors import RequestError, brief, inconsistent
from seriatim.cluster.protocol.outcome import RetryableFailure
from seriatim.cluster.protocol.request import EngineRequest
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.runtime.local_calls import NearbyActor
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.timeouts import beat_s, num_beats
from seriatim.workers.channel import new_address

_RESTART_PAUSE_S = 0.2
_START_S = 60  # How much longer an actor may take over its first answer.


class Actors(Protocol):
    """A way to start and kill output actors."""

    def start(self) -> Any: ...

    def kill(self, actor: Any) -> None: ...


class RayActors:
    """Output actors on Ray."""

    def start(self) -> Any:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor: Any = ray.remote(OrderedOutput)
        nearby = NearbyActor(actor.options(num_cpus=0, scheduling_strategy=here).remote(), new_address())
        nearby.handle.listen.remote(nearby.address)
        return nearby

    def kill(self, actor: Any) -> None:
        ray.kill(actor.handle)


@dataclass(frozen=True)
class Line:
    """One attempt's place at an output actor. Send the attempt once `opened` is done."""

    id: AttemptId
    actor: Any
    opened: asyncio.Task[None]
    put: Callable[[Chunk], None]
    end: Callable[[RetryableFailure | RequestError], None]


class Receiver:
    """Fetches chunks from the output actor, and hands each to its request.

    One open call to the actor serves every request of the replica. Make it outside any request.
    """

    def __init__(self, actors: Actors, timeout_s: float, incidents: Incidents) -> None:
        self._actors = actors
        self._timeout_s = timeout_s
        self._incidents = incidents
        self._lines: dict[AttemptId, Line] = {}
        self._background = Background()
        self._start()
        self._background.start(self._watch())

    @contextmanager
    def line(
        self,
        request: EngineRequest,
        put: Callable[[Chunk], None],
        end: Callable[[RetryableFailure | RequestError], None],
    ) -> Iterator[Line]:
        """`put` gets the attempt's chunks in order, and `end` hears if no more can come."""
        attempt = request.request_id, request.attempt
        starts = {i: choice.num_records for i, choice in enumerate(request.choices) if choice.needs_model}
        opened = self._background.start(self._tell(self._actor, "open", attempt, starts))
        line = self._lines[attempt] = Line(attempt, self._actor, opened, put, end)
        try:
            yield line
        finally:
            del self._lines[attempt]
            self._background.start(self._tell_once_open(line, "close"))

    def close_choice(self, line: Line, choice: int) -> None:
        self._background.start(self._tell_once_open(line, "close_choice", choice))

    async def _tell_once_open(self, line: Line, method: str, *arguments: Any) -> None:
        # An async actor may reorder calls, and a close that overtook its open would leak the id.
        await asyncio.shield(line.opened)
        await self._tell(line.actor, method, line.id, *arguments)

    async def _tell(self, actor: Any, method: str, *arguments: Any) -> None:
        try:
            await getattr(actor, method).remote(*arguments)
        except RayError as error:
            self._replace(actor, brief(error))

    def _start(self, pause_s: float = 0) -> None:
        self._actor = self._actors.start()
        self._silent_beats = -num_beats(_START_S, self._timeout_s)
        self._taking = self._background.start(self._take(self._actor, pause_s))

    def _replace(self, actor: Any, cause: str) -> None:
        if actor is self._actor:
            logger.error("Replacing the output actor: %s", cause)
            self._actors.kill(actor)
            self._taking.cancel()
            self._start(_RESTART_PAUSE_S)
            for line in self._lines.values():
                line.end(RetryableFailure(f"the output actor was lost ({cause})", "none"))

    async def _take(self, actor: Any, pause_s: float) -> None:
        await asyncio.sleep(pause_s)
        while True:
            try:
                news = await actor.take.remote(beat_s(self._timeout_s))
            except RayError as error:
                self._replace(actor, brief(error))
                return
            self._silent_beats = 0
            self._incidents.num_reordered += news.num_reordered
            self._incidents.num_repeated += news.num_repeated
            for chunk in news.chunks:
                if line := self._lines.get(chunk.attempt_id):
                    line.put(chunk)
            for attempt, reason in news.broken.items():
                if line := self._lines.get(attempt):
                    line.end(inconsistent(reason))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(beat_s(self._timeout_s))
            self._silent_beats += 1
            if self._silent_beats > num_beats(self._timeout_s, self._timeout_s):
                self._replace(self._actor, f"no sign of life within health_timeout_s, {self._timeout_s:g} s")
