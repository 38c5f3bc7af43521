"""Keeping the workers fed, and sending what they produce to the output actors."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError

from seriatim.cluster.background import Background
from seriatim.cluster.engine.grammar_cache import GrammarCache
from seriatim.cluster.engine.image_cache import ImageCache
from seriatim.cluster.engine.request import EngineRequest, GrammarWanted
from seriatim.cluster.engine.scheduler import Progress, Scheduler
from seriatim.cluster.engine.worker_group import WorkerGroup
from seriatim.cluster.errors import RequestError, bad_field, brief, output_actor_lost, unavailable
from seriatim.cluster.log import logger
from seriatim.cluster.output.chunk import Chunk
from seriatim.cluster.settings import Settings
from seriatim.workers.plan import PlanResult
from seriatim.workers.vision.images import BadImage

# Decode steps are grouped into plans of about this long: enough to spread Ray's cost per call, and little
# enough that a stream looks smooth and a new request is not kept waiting. A GPU works through the calls.
_PLAN_SECONDS = {"cpu": 0.2, "cuda": 0.02}

# Each choice's final number of records, or why there is none.
Outcome = tuple[int, ...] | RequestError | GrammarWanted


@dataclass(frozen=True)
class _Call:
    attempt: int
    output: Any  # The caller's OrderedOutput actor.
    outcome: asyncio.Future[Outcome]


class StepLoop:
    def __init__(self, scheduler: Scheduler, workers: WorkerGroup, settings: Settings) -> None:
        self._scheduler, self._workers = scheduler, workers
        self._depth, self._max_passes = settings.plans_in_flight, settings.max_decode_steps
        self._calls: dict[str, _Call] = {}
        self._results: deque[Coroutine[Any, Any, PlanResult | None]] = deque()
        self._launched = asyncio.Event()
        self._passes = 1
        self._background = Background()
        self._grammars = GrammarCache(workers, self._background)
        self.images = ImageCache(
            workers, self._background, settings.image_cache_bytes, workers.embedding_bytes
        )
        self._ping: asyncio.Task[None] | None = None
        self._failure: str | None = None
        self._refusal: str | None = None
        self._task = self._background.start(self._run())

    async def generate(self, request: EngineRequest, output: Any) -> Outcome:
        """Open for the request's life. Cancelling it frees the request."""
        if self._refusal:
            return unavailable(self._refusal)
        call = _Call(request.attempt, output, asyncio.get_running_loop().create_future())
        if self._calls.setdefault(request.request_id, call) is not call:
            return RequestError(f"the request {request.request_id} is already running")
        try:
            async with AsyncExitStack() as held:
                if request.grammar_key is not None or request.images:
                    await self._until_ended(call, self._hold(request, held))
                if not call.outcome.done():
                    self._schedule(request, held)
                return await call.outcome
        finally:
            del self._calls[request.request_id]

    async def _until_ended(self, call: _Call, work: Coroutine[Any, Any, None]) -> None:
        """Do the work, unless the call is ended first, as it is when the engine stops."""
        task: asyncio.Future[Any] = asyncio.create_task(work)
        try:
            await asyncio.wait([task, call.outcome], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def _hold(self, request: EngineRequest, held: AsyncExitStack) -> None:
        """Have the workers hold the request's grammar and images, or end it."""
        try:
            if (key := request.grammar_key) is not None:
                if request.grammar is not None:
                    self._grammars.add(request.grammar)
                if key not in self._grammars:
                    self._end(request.request_id, GrammarWanted())
                    return
                await held.enter_async_context(self._grammars.held(key))
            if request.images:
                await held.enter_async_context(self.images.held(request.images))
        except RayError as error:
            self._end(
                request.request_id, unavailable(f"the workers could not load the grammar ({brief(error)})")
            )
        except BadImage as error:  # Another request may have sent the same image first, in another field.
            param = next(image.param for image in request.images if image.key == error.key)
            self._end(request.request_id, bad_field(param, str(error)))
        except RequestError as error:
            self._end(request.request_id, error)

    def _schedule(self, request: EngineRequest, held: AsyncExitStack) -> None:
        try:
            self._scheduler.add(request)
        except ValueError as error:
            self._end(request.request_id, RequestError(str(error)))
        else:
            held.callback(self._scheduler.abort, request.request_id)
            self._launch()

    def refuse(self, reason: str) -> int:
        """End every open request, and every later one, with this error. Returns how many were open."""
        self._refusal = reason
        for request_id in self._calls:
            self._end(request_id, unavailable(reason))
        return len(self._calls)

    async def check(self) -> str | None:
        """Why the engine cannot answer, if it cannot. A busy engine is watched by its plans' time limit."""
        if not self._failure and not self._scheduler.in_flight:
            if self._ping is None or self._ping.done():
                self._ping = self._background.start(self._check_workers())
            await asyncio.shield(self._ping)
        return self._failure

    async def _check_workers(self) -> None:
        try:
            await self._workers.ping()
        except (RayError, TimeoutError) as error:
            self._fail(error)

    async def _run(self) -> None:
        try:
            while True:
                while not self._scheduler.in_flight:
                    self._launched.clear()
                    await self._launched.wait()
                passes = max(row.num_passes for row in self._scheduler.in_flight[0].rows)
                started = time.monotonic()
                progress = self._scheduler.commit(await self._next_result())
                fitting = round(
                    passes * _PLAN_SECONDS[self._workers.device] / max(time.monotonic() - started, 1e-6)
                )
                self._passes = max(1, min(self._max_passes, fitting, 2 * self._passes))
                self._launch()
                self._settle(progress)
        except Exception as error:
            self._fail(error)

    async def _next_result(self) -> PlanResult:
        """A GPU worker answers each plan with the result of the one before. The last has to be asked for."""
        while True:
            if not self._results:
                self._results.append(self._background.call(self._workers.execute, None))
            if result := await self._results.popleft():
                return result

    def _launch(self) -> None:
        while len(self._scheduler.in_flight) < self._depth and (plan := self._scheduler.plan(self._passes)):
            self._results.append(self._background.call(self._workers.execute, plan))
            self._launched.set()

    def _settle(self, progress: Progress) -> None:
        by_output: dict[Any, list[Chunk]] = defaultdict(list)
        for chunk in progress.chunks:
            by_output[self._calls[chunk.request_id].output].append(chunk)
        for output, chunks in by_output.items():
            self._background.start(self._deliver(output, chunks))
        for request_id, lengths in progress.finished.items():
            self._end(request_id, lengths)

    async def _deliver(self, output: Any, chunks: list[Chunk]) -> None:
        """The reply names choices that nobody reads any more, which is how a stop string reaches us."""
        try:
            unwanted = await output.put.remote(chunks)
        except RayError as error:
            for chunk in chunks:
                self._end(chunk.request_id, output_actor_lost(error))
            return
        for request_id, attempt, choice in unwanted:
            if request_id in self._calls and self._calls[request_id].attempt == attempt:
                self._settle(self._scheduler.stop_choice(request_id, choice))

    def _end(self, request_id: str, outcome: Outcome) -> None:
        if (call := self._calls.get(request_id)) and not call.outcome.done():
            call.outcome.set_result(outcome)

    def _fail(self, error: BaseException) -> None:
        if self._failure:
            return
        self._failure = f"the engine's workers failed and are being replaced ({brief(error)})"
        logger.error("The workers failed: %s", error)
        self.refuse(self._failure)
        while self._results:
            self._results.pop().close()
        self._task.cancel()
        self._workers.close()
