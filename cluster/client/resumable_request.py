"""Runs a request on an engine, and resubmits its unfinished choices when that engine fails."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from seriatim.cluster.client.failover import Failover
from seriatim.cluster.client.routing.prefixes import prefix_hashes_of
from seriatim.cluster.client.routing.replica import EngineReplica
from seriatim.cluster.client.routing.router import EngineRouter
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.metrics.incidents import Incidents
from seriatim.cluster.output.receiver import Line, Receiver
from seriatim.cluster.output.reorder import IntegrityError
from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.errors import RequestError, brief, inconsistent, overloaded
from seriatim.cluster.protocol.outcome import GrammarWanted, Outcome, QueueFull, RetryableFailure
from seriatim.cluster.protocol.request import EngineRequest
from seriatim.cluster.runtime.log import logger, request_id, set_request_id
from seriatim.cluster.runtime.timeouts import answer_to, is_done_within

# Chunks may trail the engine's word that it has sent them all by this many health timeouts.
_SHORTFALL = 3
_UPDATED = partial(
    RequestError,
    "the weights have been updated, so the stream cannot be resumed",
    None,
    409,
    "fingerprint_changed",
)


class ResumableRequest:
    """One request's attempts, each of them one open call to an engine.

    `run` goes on whether or not anyone takes the chunks, which max_tokens bounds.

    Given a `fingerprint`, it uses only engines that have it.
    """

    def __init__(
        self,
        request: EngineRequest,
        fingerprint: str | None,
        router: EngineRouter,
        receiver: Receiver,
        incidents: Incidents,
        settings: Settings,
    ) -> None:
        self._router = router
        self._receiver = receiver
        self._timeout_s = settings.health_timeout_s
        self._request_id = request.request_id
        self._prefix_hashes = prefix_hashes_of(request)
        self._length = max((len(each.prompt) + each.params.max_tokens for each in request.choices), default=0)
        self._incidents = incidents
        self._log_id = request_id()
        self.engine: str | None = None  # That of the latest attempt.
        self._adapter = request.adapter_key
        self._failover = Failover(request, settings.max_failovers, settings.is_controlled)
        self._is_pinned = fingerprint is not None and settings.is_controlled
        if fingerprint is not None:
            self._failover.pin(fingerprint)
        self._chunks: list[Chunk] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()
        self._is_cut = False  # The text has ended a choice, so the engine may still be working.
        self._line: Line | None = None
        self._call: Any = None

    async def take(self) -> list[Chunk]:
        """Everything that has come. An error is raised only after the chunks before it are taken."""
        while not self._chunks:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        chunks = self._chunks
        self._chunks = []
        return chunks

    async def take_by(self, deadline: float) -> list[Chunk]:
        """The same, but it gives nothing at that time on the loop's clock, and in place of an error."""
        if not self._chunks and not self._error:
            self._news.clear()
            timer = asyncio.get_running_loop().call_at(deadline, self._news.set)
            try:
                await self._news.wait()
            finally:
                timer.cancel()
        chunks = self._chunks
        self._chunks = []
        return chunks

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._news.set()

    def close_choice(self, choice: int) -> None:
        if self._failover.open_choices.pop(choice, None):
            self._is_cut = True
            if self._line and self._failover.open_choices:
                self._receiver.close_choice(self._line, choice)

    async def run(self) -> None:
        set_request_id(self._log_id)
        failover = self._failover
        since = 0
        full: list[EngineReplica] = []
        try:
            while failover.open_choices:
                replica = await self._router.choose(
                    self._prefix_hashes,
                    failover.fingerprint,
                    since,
                    full,
                    self._length,
                    failover.version,
                    self._adapter,
                )
                if replica is None:
                    raise overloaded("the queue of every engine is full (see --max-queued-seqs)")
                self.engine = replica.name
                ending = await self._attempt(replica) if failover.open_choices else None
                if isinstance(ending, RequestError):
                    raise ending
                if isinstance(ending, QueueFull):
                    full.append(replica)
                    failover.redirect()
                elif ending and failover.open_choices:
                    logger.warning(
                        "%s was interrupted on %s: %s", self._request_id, replica.name, ending.reason
                    )
                    failover.retry(ending)
                    self._incidents.num_moves += ending.blame == "declined"
                    self._incidents.num_failovers += ending.blame != "declined"
                    since = self._router.recheck()
                    full = []
        except Exception as error:
            self.fail(error)

    async def _attempt(self, replica: EngineReplica) -> RetryableFailure | RequestError | QueueFull | None:
        """It gives None once every choice has all of its records."""
        failover = self._failover
        request = self._failover.resubmission()
        ending: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def end(outcome: RetryableFailure | RequestError | QueueFull | None) -> None:
            if not ending.done():
                ending.set_result(outcome)

        def put(chunk: Chunk) -> None:
            replica.silent_beats = 0
            try:
                if not ending.done() and (new := failover.accept(chunk)):
                    self._chunks.append(new)
                    self._news.set()
            except IntegrityError as error:
                is_updated = self._is_pinned and chunk.fingerprint != failover.fingerprint
                end(_UPDATED() if is_updated else inconsistent(f"choice {chunk.choice}: {error}"))
            if not failover.open_choices:
                end(None)

        async def send(line: Line) -> None:
            try:
                await answer_to(asyncio.shield(line.opened))
            except Exception as error:
                end(RetryableFailure(f"the output actor was lost ({brief(error)})", "none"))
                return
            if isinstance(outcome := await self._send(replica, request, line.actor), tuple):
                await is_done_within(ending, _SHORTFALL * self._timeout_s)
                outcome = RetryableFailure(
                    f"the engine sent {sum(outcome)} records, and not all arrived", "none"
                )
            end(outcome)

        with replica.running(len(failover.open_choices), end), self._receiver.line(request, put, end) as line:
            self._line = line
            sending = asyncio.create_task(send(line))
            try:
                return await ending  # type: ignore[no-any-return]
            finally:
                if self._call is not None and (failover.open_choices or self._is_cut):
                    self._call.cancel()
                sending.cancel()
                self._line = self._call = None

    async def _send(
        self, replica: EngineReplica, request: EngineRequest, output: Any
    ) -> tuple[int, ...] | RetryableFailure | RequestError | QueueFull:
        """A grammar can take megabytes, so it is sent only to an engine that asks for it."""
        for version in (replace(request, grammar=None), request):
            try:
                self._call = self._router.deployment.call(
                    replica.name, "generate", version, self._prefix_hashes, output
                )
                outcome: Outcome = await answer_to(self._call)
            except Exception as error:
                return replica.retryable(f"the engine was lost ({brief(error)})")
            self._call = None
            if not isinstance(outcome, GrammarWanted):
                return outcome
        return RequestError("the engine did not take the request's grammar", status=500)
