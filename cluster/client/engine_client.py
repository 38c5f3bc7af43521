"""An ingress replica's source of tokens: each request's journey, turned into its events."""

import asyncio

from seriatim.cluster.api.common.handler import Events, Json
from seriatim.cluster.client.coalescing import Outbox, gap_s
from seriatim.cluster.client.resumable_request import Journey
from seriatim.cluster.client.routing.router import Fleet
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.metrics.incidents import Incidents
from seriatim.cluster.output.receiver import Receiver
from seriatim.cluster.protocol.errors import RequestError, unavailable
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.text.output_processor import Reply


class EngineClient:
    """Make it outside any request."""

    def __init__(
        self, fleet: Fleet, receiver: Receiver, incidents: Incidents, settings: Settings, cores: int
    ) -> None:
        self._cores, self._most_gap_s = cores, settings.stream_delay_s
        self._fleet, self._receiver, self._incidents, self._settings = fleet, receiver, incidents, settings
        self._journeys: dict[Journey, asyncio.Task[None]] = {}
        self._refusal: RequestError | None = None
        self._background = Background()

    async def events(self, reply: Reply) -> Events:
        if self._refusal:
            raise self._refusal
        events = reply.start()
        if not reply.open_choices:
            reply.fingerprint = reply.fingerprint or self._fleet.fingerprint
            yield events
            return
        journey = Journey(
            reply.request, reply.fingerprint, self._fleet, self._receiver, self._incidents, self._settings
        )
        self._journeys[journey] = self._background.start(journey.run())
        now, outbox = asyncio.get_running_loop().time, Outbox()
        try:
            while reply.open_choices:
                chunks = await (journey.take_by(outbox.due) if outbox.events else journey.take())
                for chunk in chunks:
                    events += reply.feed(chunk)
                    if reply.error:
                        break
                reply.engine = journey.engine
                for event in events:
                    if event.is_cut:
                        journey.close_choice(event.choice)
                outbox.add(events)
                events = []
                if outbox.events and (not chunks or reply.error or now() >= outbox.due):
                    gap = gap_s(len(self._journeys), self._cores, self._most_gap_s)
                    # A deadline cancels this generator, so nothing may still be held by then.
                    yield outbox.empty(min(now() + gap, reply.deadline - gap))
                if reply.error:
                    raise reply.error
        finally:
            reply.engine = journey.engine
            self._journeys.pop(journey).cancel()

    def refuse(self, error: RequestError) -> None:
        """End every open request, and every later one, with this error."""
        self._refusal = error
        for journey, task in self._journeys.items():
            journey.fail(error)
            task.cancel()

    def fingerprints(self) -> set[str]:
        return {self._fleet.fingerprint, *(member.fingerprint for member in self._fleet.members.values())} - {
            ""
        }

    def health(self) -> Json:
        if failure := self._fleet.failure:
            raise unavailable(failure)
        ready, unready = self._fleet.readiness()
        return {"ready_engines": ready, "unready_engines": unready}
