"""The engine's step loop."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

from ray.exceptions import RayActorError, RayError

from seriatim.cluster.config.hashes import config_hash_of
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.adapter_cache import AdapterCache
from seriatim.cluster.engine.executor.base import Executor
from seriatim.cluster.engine.executor.health import watch
from seriatim.cluster.engine.image_cache import ImageCache
from seriatim.cluster.engine.scheduler.scheduler import Progress, Scheduler
from seriatim.cluster.engine.worker_cache import GrammarCache
from seriatim.cluster.protocol.chunk import Chunk, Chunks, Waits
from seriatim.cluster.protocol.errors import RequestError, bad_field, brief, unavailable
from seriatim.cluster.protocol.outcome import (
    Blame,
    EngineStatus,
    GrammarWanted,
    Outcome,
    PrefixHashes,
    QueueFull,
    RetryableFailure,
)
from seriatim.cluster.protocol.request import EngineRequest
from seriatim.cluster.protocol.state import Adapter, PauseMode, Version
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.timeouts import beat_s
from seriatim.workers.protocol.images import BadImage
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, SchedulerOutput

# Each of a plan's rows becomes a chunk. Past so many a second for each core, sending them would slow the
# model.
_CHUNKS_PER_CORE_S = 1000
_MOST_CORES = 16  # An engine and an ingress are one thread each, so more cores do not help them.
_PROMPTS_KEPT = 1024


@dataclass
class _Call:
    request: EngineRequest
    output: Any  # The caller's OrderedOutput actor.
    outcome: asyncio.Future[Outcome]
    arrived: float
    started_at: dict[int, float] = field(default_factory=dict)  # By choice, until its first chunk.
    freed: asyncio.Event = field(default_factory=asyncio.Event)
    is_loading_grammar: bool = False


class EngineCore:
    """One copy of the model: it admits requests, keeps the workers fed, and sends tokens to output actors.

    Make it outside any request, over workers that have started.
    """

    def __init__(self, name: str, workers: Executor, settings: Settings, num_cores: int = 1) -> None:
        config = workers.config
        self._chunks_per_s = _CHUNKS_PER_CORE_S * min(num_cores, _MOST_CORES)
        self._name = name
        self._workers = workers
        self._settings = settings
        self._config_hash = config_hash_of(config, settings)
        self._scheduler = Scheduler(
            config, workers.num_blocks, workers.fingerprint, settings.enable_prefix_caching
        )
        self._calls: dict[str, _Call] = {}
        self._num_unready = (
            0  # Sequences that wait for a grammar, an image, an adapter or the end of a pause.
        )
        self._results: deque[Coroutine[Any, Any, ModelRunnerOutput | None]] = deque()
        self._launched = asyncio.Event()
        self._passes = 1
        self._background = Background()
        self._grammars = GrammarCache(workers, self._background)
        self._adapters = AdapterCache(workers, self._background, settings.num_host_adapters)
        embedding_bytes = 4 * config.spec.vision.width if config.spec.vision else 0
        self._images = ImageCache(workers, self._background, settings.image_cache_bytes, embedding_bytes)
        # Of the latest prompts, so that every ingress learns what the others have sent here.
        self._prefixes: deque[PrefixHashes] = deque(maxlen=_PROMPTS_KEPT)
        self._num_prompts = 0
        self._num_resumed = 0
        self._failure: str | None = None
        self._is_open = asyncio.Event()  # To new requests.
        self._is_open.set()
        self._is_frozen = False
        self._changed = asyncio.Event()
        self.is_current: Callable[[], bool] = lambda: True  # Not if it may have missed an update.
        self._tasks = [
            self._background.start(self._or_fail(work))
            for work in (self._run(), watch(workers, settings), self._check_callers())
        ]

    async def generate(
        self, request: EngineRequest, prefix_hashes: PrefixHashes, output: Any, *, replica: str
    ) -> Outcome:
        """Run one attempt at a request. Cancelling the call frees the request, and so does a later attempt.

        `replica` is whom the caller means. Serve brings the call elsewhere if that one has just gone.
        """
        if replica != self._name:
            return RetryableFailure("the engine has left", "declined")
        if self._is_queue_full(request):
            return QueueFull()
        self._prefixes.append(prefix_hashes)
        self._num_prompts += 1
        self._num_resumed += any(choice.num_records for choice in request.choices)
        while earlier := self._calls.get(request.request_id):
            if earlier.request.attempt >= request.attempt:
                return RequestError(f"the request {request.request_id} is already running")
            self._end(request.request_id, RetryableFailure("a later attempt took its place", "declined"))
            await earlier.freed.wait()
        if self._failure:
            return RetryableFailure(self._failure, "declined")
        loop = asyncio.get_running_loop()
        call = self._calls[request.request_id] = _Call(request, output, loop.create_future(), loop.time())
        try:
            async with AsyncExitStack() as held:
                if request.grammar_key is not None or request.images or request.adapter:
                    with self._counted(request):
                        await self._until_ended(call, self._hold(call, held))
                while not (self._is_open.is_set() or call.outcome.done()):
                    with self._counted(request):
                        await self._until_ended(call, self._is_open.wait())
                if not call.outcome.done():
                    self._schedule(request, held)
                return await call.outcome
        finally:
            del self._calls[request.request_id]
            call.freed.set()

    async def status(self, num_prompts: int | None = None, *, replica: str | None = None) -> EngineStatus:
        """`num_prompts` is that of the caller's last status."""
        scheduler = self._scheduler
        config = self._workers.config
        num_new = 0 if num_prompts is None else max(0, self._num_prompts - num_prompts)
        cache_tokens = config.tokens_in(scheduler.pool.num_blocks)
        return EngineStatus(
            name=self._name,
            failure=self._failure,
            config_hash=self._config_hash,
            fingerprint=self._workers.fingerprint,
            max_model_len=config.max_model_len,
            num_running=len(scheduler.running),
            num_waiting=self._count_waiting(),
            num_blocks=scheduler.pool.num_blocks,
            num_used_blocks=scheduler.pool.num_blocks - scheduler.pool.num_free,
            num_preemptions=scheduler.num_preemptions,
            num_images_encoded=self._images.num_encoded,
            num_resumed=self._num_resumed,
            cache_tokens=cache_tokens if self._settings.enable_prefix_caching else 0,
            num_prompts=self._num_prompts,
            prefixes=tuple(islice(reversed(self._prefixes), num_new))[::-1],
            longest_output=max((each.num_records for each in scheduler.running.values()), default=0),
            **asdict(scheduler.draft_counts),
            version=scheduler.version.number,
            adapters=self._adapters.keys,
        )

    async def check_adapter(self, adapter: Adapter, *, replica: str | None = None) -> RequestError | None:
        """Have the workers load it, and return what is wrong with it."""
        try:
            async with self._adapters.held(adapter):
                return None
        except RequestError as error:
            return error

    def run_until_failure(
        self, work: Coroutine[Any, Any, None], then: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        """If the work raises, that is the engine's failure."""
        self._tasks.append(self._background.start(self._or_fail(work)))
        self._tasks[-1].add_done_callback(lambda _: self._failure and self._background.start(then()))

    async def halt(self, mode: PauseMode) -> None:
        """Return once no plan is in flight, nor will be until `carry_on`. New requests wait meanwhile."""
        self._is_open.clear()
        if mode == "wait":
            await self._until(lambda: self._scheduler.is_idle)
        self._is_frozen = True
        await self._until(lambda: not self._scheduler.in_flight)
        if mode == "abort":
            self._settle(self._scheduler.abort_all())

    def carry_on(self) -> None:
        self._is_frozen = False
        self._is_open.set()
        self.launch()

    def set_version(self, version: Version, resets_cache: bool) -> None:
        """To reset the cache, it has to be halted."""
        self._scheduler.version = version
        if resets_cache:
            self._scheduler.reset_cache(self._workers.fingerprint, version)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self._failure):
            self._changed.clear()
            await self._changed.wait()

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here. Its workers and their placement group go with it."""
        if self._failure:
            raise RuntimeError(self._failure)

    def _is_queue_full(self, request: EngineRequest) -> bool:
        limit = self._settings.max_queued_seqs
        if request.is_resumed or self._count_waiting() < limit:
            return False
        return self._count_ahead_of(request) >= limit

    def _count_waiting(self) -> int:
        """The sequences that are not running."""
        return self._num_unready + self._scheduler.num_waiting

    def _count_ahead_of(self, request: EngineRequest) -> int:
        """Those of them that would start before all of a new request's own."""
        total = 0
        for other in (call.request for call in self._calls.values()):
            if other.tenant == request.tenant and other.priority <= request.priority:
                waiting = self._scheduler.count_waiting(other.request_id)
                total += min(len(other.choices) if waiting is None else waiting, len(request.choices))
        return total

    @contextmanager
    def _counted(self, request: EngineRequest) -> Iterator[None]:
        own = sum(choice.needs_model for choice in request.choices)
        self._num_unready += own
        try:
            yield
        finally:
            self._num_unready -= own

    async def _until_ended(self, call: _Call, work: Coroutine[Any, Any, Any]) -> None:
        """Do the work, unless the call is ended first, as it is when the engine stops."""
        task: asyncio.Future[Any] = asyncio.create_task(work)
        try:
            await asyncio.wait([task, call.outcome], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def _hold(self, call: _Call, held: AsyncExitStack) -> None:
        """Have the workers hold the request's grammar, images and adapter, or end it."""
        request = call.request
        try:
            if (key := request.grammar_key) is not None:
                if request.grammar is not None:
                    self._grammars.add(request.grammar)
                if key not in self._grammars:
                    self._end(request.request_id, GrammarWanted())
                    return
                call.is_loading_grammar = True
                await held.enter_async_context(self._grammars.held(key))
                call.is_loading_grammar = False
            if request.images:
                await held.enter_async_context(self._images.held(request.images))
            if request.adapter:
                await held.enter_async_context(self._adapters.held(request.adapter))
        except RayActorError as error:
            self._fail(error)
        except RayError as error:
            self._end(
                request.request_id,
                unavailable(f"the workers could not load the grammar or adapter ({brief(error)})"),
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
            held.callback(self._abort, request.request_id)
            self.launch()

    def _abort(self, request_id: str) -> None:
        self._scheduler.abort(request_id)
        self.launch()  # If it was quarantined, the others were waiting for it.

    async def _or_fail(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except Exception as error:
            self._fail(error)

    async def _run(self) -> None:
        now = asyncio.get_running_loop().time
        while True:
            while not self._scheduler.in_flight:
                self._launched.clear()
                await self._launched.wait()
            rows = self._scheduler.in_flight[0].rows
            started = now()
            progress = self._scheduler.update_from_output(await self._next_result())
            self._fit_passes(len(rows), (now() - started) / max(row.num_passes for row in rows))
            self.launch()
            self._settle(progress)

    def _fit_passes(self, num_rows: int, pass_s: float) -> None:
        """A plan has one pass, so that each token leaves when it is made, unless messages are too many."""
        wanted_s = max(self._workers.min_plan_s, num_rows / self._chunks_per_s)
        fitting = round(wanted_s / max(pass_s, 1e-6))
        self._passes = max(1, min(self._settings.max_decode_steps, fitting, 2 * self._passes))

    async def _next_result(self) -> ModelRunnerOutput:
        """A GPU worker answers each plan with the result of the one before. The last has to be asked for."""
        while True:
            if not self._results:
                self._results.append(self._background.call(self._workers.execute, None))
            if result := await self._results.popleft():
                return result

    def launch(self) -> None:
        """Send as many plans as may be in flight."""
        scheduler = self._scheduler
        self._changed.set()
        if self._is_frozen or not self.is_current():
            return
        try:
            while not self._failure and len(scheduler.in_flight) < self._settings.plans_in_flight:
                if not (plan := scheduler.schedule(self._passes)):
                    return
                self._results.append(self._background.call(self._workers.execute, plan))
                self._note_started(plan)
                self._launched.set()
        except Exception as error:
            self._fail(error)

    def _note_started(self, plan: SchedulerOutput) -> None:
        for new_seq in plan.new_seqs:
            if new_seq.epoch == 1:
                sequence = self._scheduler.running[new_seq.sequence]
                self._calls[sequence.request.request_id].started_at[sequence.index] = (
                    asyncio.get_running_loop().time()
                )

    def _settle(self, progress: Progress) -> None:
        by_output: dict[Any, Chunks] = defaultdict(Chunks)
        for chunk in progress.chunks:
            call = self._calls[chunk.request_id]
            if (started_at := call.started_at.pop(chunk.choice, None)) is not None:
                chunk = chunk._replace(
                    waits=Waits(started_at - call.arrived, asyncio.get_running_loop().time() - started_at)
                )
            by_output[call.output].append(chunk)
        for output, chunks in by_output.items():
            self._background.start(self._deliver(output, chunks))
        for request_id, lengths in progress.finished.items():
            self._end(request_id, lengths)

    async def _deliver(self, output: Any, chunks: list[Chunk]) -> None:
        """The reply names choices that nobody reads any more, which is how a stop string reaches us."""
        try:
            unwanted = await output.put.remote(chunks)
        except RayError as error:
            for request_id, call in self._calls.items():
                if call.output == output:
                    self._end(
                        request_id, RetryableFailure(f"the output actor was lost ({brief(error)})", "none")
                    )
            return
        for request_id, attempt, choice in unwanted:
            if request_id in self._calls and self._calls[request_id].request.attempt == attempt:
                self._settle(self._scheduler.stop_choice(request_id, choice))
        if unwanted:
            self.launch()

    async def _check_callers(self) -> None:
        """A dead ingress cancels nothing. Its output actor goes with it, which an empty message finds out."""
        while True:
            await asyncio.sleep(beat_s(self._settings.health_timeout_s))
            for output in dict.fromkeys(call.output for call in self._calls.values()):
                self._background.start(self._deliver(output, []))

    def _end(self, request_id: str, outcome: Outcome) -> None:
        if (call := self._calls.get(request_id)) and not call.outcome.done():
            call.outcome.set_result(outcome)

    def _fail(self, error: BaseException) -> None:
        if self._failure:
            return
        self._failure = f"the engine's workers failed ({brief(error)})"
        self._changed.set()
        by_workers = isinstance(error, RayError | TimeoutError)
        logger.error("The workers failed: %s", brief(error), exc_info=None if by_workers else error)
        for request_id, blame in self._blame(by_workers).items():
            self._end(request_id, RetryableFailure(self._failure, blame))
        while self._results:
            self._results.pop().close()
        for task in self._tasks:
            task.cancel()
        self._workers.close()

    def _blame(self, by_workers: bool) -> dict[str, Blame]:
        """A request that the workers had not seen cannot have harmed them. Any can have harmed the engine."""
        if not by_workers:
            return dict.fromkeys(self._calls, "shared")
        quarantined = self._scheduler.quarantined
        loading = [call.request for call in self._calls.values() if call.is_loading_grammar]
        seen = {request.request_id for request in loading} | ({quarantined} if quarantined else set())
        # A suspect's grammar is the likelier cause, and it cannot be loaded while nothing else runs.
        if not quarantined and not any(request.is_suspect for request in loading):
            seen |= self._scheduler.requests_at_workers()
        blame: Blame = "sole" if seen == {quarantined} else "shared"
        return {request_id: blame if request_id in seen else "none" for request_id in self._calls}
