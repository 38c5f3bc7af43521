"""An ingress replica's source of tokens: each request's chunks, turned into its events."""

import asyncio

from seriatim.cluster.client.coalescing import Outbox, gap_s
from seriatim.cluster.client.resumable_request import ResumableRequest
from seriatim.cluster.client.routing.router import EngineRouter
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.metrics.incidents import Incidents
from seriatim.cluster.output.receiver import Receiver
from seriatim.cluster.protocol.errors import RequestError, brief, unavailable
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.protocol.state import Adapter
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.runtime.timeouts import answer_to
from seriatim.cluster.text.output_processor import OutputProcessor
from seriatim.cluster.text.pipeline import Events


class EngineClient:
    """Runs requests on the engines, and yields their events. Make it outside any request."""

    def __init__(
        self, router: EngineRouter, receiver: Receiver, incidents: Incidents, settings: Settings, cores: int
    ) -> None:
        self._cores = cores
        self._most_gap_s = settings.stream_delay_s
        self._router = router
        self._receiver = receiver
        self._incidents = incidents
        self._settings = settings
        self._requests: dict[ResumableRequest, asyncio.Task[None]] = {}
        self._refusal: RequestError | None = None
        self._background = Background()

    async def events(self, reply: OutputProcessor) -> Events:
        if self._refusal:
            raise self._refusal
        events = reply.start()
        if not reply.open_choices:
            reply.fingerprint = reply.fingerprint or self._router.fingerprint
            yield events
            return
        resumable = ResumableRequest(
            reply.request, reply.fingerprint, self._router, self._receiver, self._incidents, self._settings
        )
        self._requests[resumable] = self._background.start(resumable.run())
        now = asyncio.get_running_loop().time
        outbox = Outbox()
        try:
            while reply.open_choices:
                chunks = await (resumable.take_by(outbox.due) if outbox.events else resumable.take())
                for chunk in chunks:
                    if reply.fingerprint not in (None, chunk.fingerprint) and (events or outbox.events):
                        outbox.add(events)  # They have to leave under the fingerprint that made them.
                        events = []
                        yield outbox.empty(outbox.due)
                    events += (made := reply.feed(chunk))
                    for event in made:
                        if event.is_cut:
                            resumable.close_choice(event.choice)
                    if reply.error:
                        break
                reply.engine = resumable.engine
                outbox.add(events)
                events = []
                if outbox.events and (not chunks or reply.error or now() >= outbox.due):
                    gap = gap_s(len(self._requests), self._cores, self._most_gap_s, reply.is_direct)
                    # A deadline cancels this generator, so nothing may still be held by then.
                    yield outbox.empty(min(now() + gap, reply.deadline - gap))
                if reply.error:
                    raise reply.error
        finally:
            reply.engine = resumable.engine
            self._requests.pop(resumable).cancel()

    async def check_adapter(self, adapter: Adapter) -> None:
        """Have an engine load it. It raises RequestError for one that does not fit the model."""
        replica = await self._router.choose((), None, 0, (), adapter=adapter.key)
        try:
            call = self._router.deployment.call(replica.name if replica else "", "check_adapter", adapter)
            refusal = await answer_to(call)
        except Exception as error:
            raise unavailable(f"the engine that was to check the adapter was lost ({brief(error)})") from None
        if refusal:
            raise refusal

    def refuse(self, error: RequestError) -> None:
        """End every open request, and every later one, with this error."""
        self._refusal = error
        for resumable, task in self._requests.items():
            resumable.fail(error)
            task.cancel()

    def fingerprints(self) -> set[str]:
        return {
            self._router.fingerprint,
            *(replica.fingerprint for replica in self._router.replicas.values()),
        } - {""}

    def health(self) -> Json:
        if failure := self._router.failure:
            raise unavailable(failure)
        ready, unready = self._router.readiness()
        return {"ready_engines": ready, "unready_engines": unready}
