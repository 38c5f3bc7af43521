"""A source of tokens whose engine is in this process."""

import asyncio
from dataclasses import dataclass, field
from types import SimpleNamespace

from seriatim.cluster.engine.core import EngineCore
from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.errors import RequestError, overloaded, unavailable
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.protocol.outcome import Outcome, RetryableFailure
from seriatim.cluster.text.output_processor import OutputProcessor
from seriatim.cluster.text.pipeline import Delta, Events

ENGINE_NAME = "local"


@dataclass
class _Open:
    """A request that is running, and its events that have yet to be taken."""

    reply: OutputProcessor
    events: list[Delta]
    error: BaseException | None = None
    news: asyncio.Event = field(default_factory=asyncio.Event)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.news.set()

    def note_outcome(self, call: asyncio.Task[Outcome]) -> None:
        if call.cancelled():
            return
        outcome = call.exception() or call.result()
        if isinstance(outcome, BaseException):
            self.fail(outcome)
        elif isinstance(outcome, RetryableFailure):  # There is no other engine to try.
            self.fail(unavailable(outcome.reason))
        elif not isinstance(outcome, tuple):
            self.fail(overloaded("the engine's queue is full (see max_queued_seqs)"))


class LocalSource:
    """Runs requests on an engine of the same event loop, for which it also stands in as the output actor.

    Nothing is streamed from it, so a request is woken only when one of its choices ends.
    """

    def __init__(self, engine: EngineCore, fingerprint: str) -> None:
        self._engine = engine
        self._fingerprint = fingerprint
        self._open: dict[str, _Open] = {}
        self._refusal: RequestError | None = None
        self.put = SimpleNamespace(remote=self._put)

    async def events(self, reply: OutputProcessor) -> Events:
        if self._refusal:
            raise self._refusal
        reply.fingerprint = self._fingerprint
        reply.engine = ENGINE_NAME
        own = _Open(reply, reply.start())
        if not reply.open_choices:
            yield own.events
            return
        self._open[reply.request.request_id] = own
        call = asyncio.create_task(self._engine.generate(reply.request, (), self, replica=ENGINE_NAME))
        call.add_done_callback(own.note_outcome)
        try:
            while reply.open_choices or own.events:
                await own.news.wait()
                own.news.clear()
                events, own.events = own.events, []
                error = own.error
                if events:
                    yield events
                if error:
                    raise error
        finally:
            del self._open[reply.request.request_id]
            call.cancel()

    async def _put(self, chunks: list[Chunk]) -> list[tuple[str, int, int]]:
        """Returns the choices that their text has ended."""
        unwanted = []
        for chunk in chunks:
            if (own := self._open.get(chunk.request_id)) is None or own.error:
                continue
            try:
                events = own.reply.feed(chunk)
            except Exception as error:  # It must fail its own request, and not the engine's delivery.
                own.fail(error)
                continue
            own.events += events
            for event in events:
                if event.finish_reason:
                    own.news.set()
                if event.is_cut:
                    unwanted.append((chunk.request_id, chunk.attempt, event.choice))
            if own.reply.error:
                own.fail(own.reply.error)
        return unwanted

    def fingerprints(self) -> list[str]:
        return [self._fingerprint]

    def health(self) -> Json:
        return {"ready_engines": 1, "unready_engines": 0}

    def refuse(self, error: RequestError) -> None:
        self._refusal = error
        for own in self._open.values():
            own.fail(error)
