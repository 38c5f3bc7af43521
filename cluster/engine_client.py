"""An ingress replica's side of a request: one open call to an engine, and tokens from its output actor."""

import asyncio
import dataclasses
from typing import Any

from seriatim.cluster.api.view import Events
from seriatim.cluster.engine.request import EngineRequest, GrammarWanted
from seriatim.cluster.errors import RequestError, brief, unavailable
from seriatim.cluster.output.receiver import Inbox, Receiver
from seriatim.cluster.text.reply import Reply

# How long chunks may trail the engine's word that it has sent them all.
_SHORTFALL_S = 30
_HEALTH_TIMEOUT_S = 5
# A request with no token yet asks this often whether there is an engine, and gives up at the second no.
_PATIENCE_S = 15


class EngineClient:
    def __init__(self, engine: Any, receiver: Receiver, fingerprint: str) -> None:
        self._engine, self._receiver, self._fingerprint = engine, receiver, fingerprint

    async def events(self, reply: Reply) -> Events:
        request, events = reply.request, reply.start()
        if not reply.open_choices:
            reply.fingerprint = self._fingerprint
            yield events
            return
        async with self._receiver.open(request.request_id, len(request.choices)) as inbox:
            call = _Call(self._engine, request, inbox.actor)
            watchers = [
                asyncio.create_task(w) for w in (_watch(call, inbox), self._wait_for_engine(reply, inbox))
            ]
            cut_short = False
            try:
                while reply.open_choices:
                    for chunk in await inbox.take():
                        self._fingerprint = chunk.fingerprint
                        events += reply.feed(chunk)
                    stopped = [event.choice for event in events if event.is_cut]
                    cut_short |= bool(stopped)
                    for choice in stopped if reply.open_choices else ():
                        inbox.actor.close_choice.remote(request.request_id, choice)
                    if events:
                        yield events
                        events = []
                    if reply.error:
                        raise reply.error
            finally:
                for watcher in watchers:
                    watcher.cancel()
                if reply.open_choices or cut_short:
                    call.cancel()

    async def failure(self) -> str | None:
        call = self._engine.status.remote()
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT_S):
                status = await call
        except Exception as error:
            call.cancel()
            return f"no engine is answering ({brief(error)})"
        self._fingerprint = status.fingerprint
        return str(status.failure) if status.failure else None

    async def _wait_for_engine(self, reply: Reply, inbox: Inbox) -> None:
        """Serve would queue a call for ever behind an engine that never comes back."""
        previous = None
        await asyncio.sleep(_PATIENCE_S)
        while not any(reply.num_records):
            if (failure := await self.failure()) and previous and not any(reply.num_records):
                inbox.fail(unavailable(failure))
            previous = failure
            await asyncio.sleep(_PATIENCE_S)


class _Call:
    """A grammar can take megabytes, so it is sent only to an engine that asks for it."""

    def __init__(self, engine: Any, request: EngineRequest, output: Any) -> None:
        self._engine, self._request, self._output = engine, request, output
        self._response = engine.generate.remote(dataclasses.replace(request, grammar=None), output)

    async def outcome(self) -> Any:
        if isinstance(outcome := await self._response, GrammarWanted):
            self._response = self._engine.generate.remote(self._request, self._output)
            return await self._response
        return outcome

    def cancel(self) -> None:
        self._response.cancel()


async def _watch(call: _Call, inbox: Inbox) -> None:
    """Turn a failed call, or tokens that never come, into an explicit error."""
    try:
        outcome = await call.outcome()
    except Exception as error:
        outcome = unavailable(f"the engine was lost ({brief(error)})")
    if not isinstance(outcome, RequestError):
        await asyncio.sleep(_SHORTFALL_S)
        outcome = RequestError(
            f"the engine sent {sum(outcome)} tokens, and not all of them arrived", status=500
        )
    inbox.fail(outcome)
