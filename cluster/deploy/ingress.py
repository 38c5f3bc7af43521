"""The Ingress deployment. Its public methods are the handle API."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar, cast

from fastapi import FastAPI
from pydantic import BaseModel, TypeAdapter
from ray import serve

from seriatim.cluster.api.common.event_ids import Event, context_for
from seriatim.cluster.api.common.service import Service
from seriatim.cluster.api.control.service import ROUTES, Controls, Route
from seriatim.cluster.api.endpoints import ENDPOINTS, Endpoint, Services
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.responses.protocol import ItemList, Response, ResponseEvent
from seriatim.cluster.api.responses.service import ResponsesService
from seriatim.cluster.api.server.control_routes import add_control_routes
from seriatim.cluster.api.server.routes import build_routes
from seriatim.cluster.client.engine_client import EngineClient
from seriatim.cluster.client.routing.router import EngineRouter
from seriatim.cluster.client.routing.serve_replicas import ServeReplicas
from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.control.follower import Follower, calling
from seriatim.cluster.deploy.metrics_exporter import Exporter
from seriatim.cluster.engine.executor.placement import count_cores
from seriatim.cluster.metrics.incidents import Incidents
from seriatim.cluster.output.receiver import RayActors, Receiver
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.protocol.json_text import Json, dumps
from seriatim.cluster.protocol.state import ServerState
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.runtime.log import logger, withhold_error_text
from seriatim.cluster.runtime.proxy.direct_server import DirectServer
from seriatim.cluster.runtime.proxy.installer import GuardInstaller
from seriatim.cluster.runtime.serve_internals import keep_replica_on_loopback, when_draining
from seriatim.workers.errors import StartupError
from seriatim.workers.garbage import collect_rarely

_Model = TypeVar("_Model", bound=BaseModel)
_STREAMS = {f"{endpoint.method}_stream": endpoint for endpoint in ENDPOINTS if endpoint.chunk}
_SANDBOX_DELAY_S = 2
_REFRESH_S = 2


class Ingress:
    """A replica that serves HTTP and the handle. It also has a method for each endpoint and control route."""

    async def __init__(  # type: ignore[misc]
        self, settings: Settings, engine: Any, store: Any, ledger: Any, coordinator: Any, deployment_id: str
    ) -> None:
        """Serve awaits it."""
        keep_replica_on_loopback()
        logger.setLevel(settings.log_level.upper())
        for each in (self._keeps_line, withhold_error_text):  # Serve logs what a handle's call raises.
            logging.getLogger("ray.serve").addFilter(each)
        incidents = Incidents()
        receiver = Receiver(RayActors(), settings.health_timeout_s, incidents)
        model = await asyncio.to_thread(_load_model, settings)
        await engine.status.remote()  # It also gives the handle its router, which lists the replicas.
        router = EngineRouter(ServeReplicas(engine), model.config_hash, settings, model.limit_length)
        await router.ready()  # No route is served until the model can answer.
        engines = EngineClient(router, receiver, incidents, settings, count_cores())
        self._service = Service(model, engines)
        name = serve.get_replica_context().replica_tag
        self._exporter = Exporter(name, self._service, router, incidents, ledger)
        self._background = Background()
        self._draining = list[asyncio.Task[None]]()
        self._responses = ResponsesService(
            self._service, lambda name, *given: getattr(store, name).remote(*given)
        )
        self._services = Services(self._service, self._responses)
        self._routes = build_routes(self._services, self._exporter.scrape)
        self._controls = Controls(
            model, calling(coordinator), engines.check_adapter, partial(router.refresh, _REFRESH_S)
        )
        add_control_routes(self._routes, self._controls)
        if settings.enable_lora:
            follower = Follower(calling(coordinator), deployment_id, name, settings.health_timeout_s)
            await _follow_adapters(follower, model, engines, self._background)
        self._direct = DirectServer(self._routes)
        installer = GuardInstaller(serve.get_replica_context().app_name, await self._direct.start())
        await installer.start()
        self._background.start(installer.follow())
        self._background.start(_start_sandbox(model))
        collect_rarely()
        when_draining(self._direct.stop_taking)
        when_draining(lambda: self._drain(settings.shutdown_timeout))

    def _keeps_line(self, line: logging.LogRecord) -> bool:
        """A refusal is no fault of ours, so it gets a line of its own and no traceback."""
        if line.exc_info and isinstance(error := line.exc_info[1], RequestError):
            self._service.refusals.note(error, "a handle's call")
            return False
        return True

    def _drain(self, seconds: float) -> asyncio.Task[None]:
        self._draining.append(self._background.start(self._service.drain(seconds)))
        return self._draining[-1]

    async def _shut_down(self, seconds: float) -> None:
        """The command calls it. When Serve stops a replica, a new request is still taken: it has others."""
        self._service.limiter.is_shut = True
        await asyncio.shield(self._drain(seconds))

    async def __del__(self) -> None:
        """Serve awaits it once the requests that it carried have ended.

        Direct and background ones may not have.
        """
        await asyncio.gather(*getattr(self, "_draining", ()))
        if hasattr(self, "_direct"):
            await self._direct.finish()
            await self._exporter.report()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._routes

    async def retrieve_response(self, response_id: str) -> Response:
        return _as_model(Response, await self._responses.retrieve("", str(response_id)))

    async def resume_response(
        self, response_id: str, starting_after: int = -1
    ) -> AsyncIterator[ResponseEvent]:
        async with aclosing(
            self.with_event_ids("resume_response", None, response_id, starting_after)
        ) as events:
            async for _, event in events:
                yield event

    async def input_items(
        self, response_id: str, after: str | None = None, limit: int = 20, order: str = "desc"
    ) -> ItemList:
        return _as_model(
            ItemList, await self._responses.input_items("", str(response_id), after, limit, order)
        )

    async def cancel_response(self, response_id: str) -> Response:
        return _as_model(Response, await self._responses.cancel("", str(response_id)))

    async def delete_response(self, response_id: str) -> None:
        await self._responses.delete("", str(response_id))

    async def with_event_ids(
        self, method: str, last_event_id: str | None, *arguments: Any, **named: Any
    ) -> AsyncGenerator[tuple[str | None, Any], None]:
        """What a streaming method gives after an event, each with its id. `Handle` calls this."""
        with self._service.limiter.entered():
            if method == "resume_response":
                kind = ResponseEvent
                batches = self._stored_events(last_event_id, *arguments, **named)
            else:
                kind, batches = await self._open_stream(method, last_event_id, *arguments, **named)
            async with aclosing(batches):
                async for batch in batches:
                    for event_id, data in batch:
                        yield event_id, _as_model(kind, data)

    def _stored_events(
        self, last_event_id: str | None, response_id: str, starting_after: int = -1
    ) -> AsyncGenerator[list[Event], None]:
        if not isinstance(starting_after, int) or starting_after < -1:
            raise bad_field("starting_after", "must be a whole number from -1")
        return self._responses.resume("", str(response_id), int(last_event_id or starting_after))

    async def _open_stream(
        self, method: str, last_event_id: str | None, request: Any
    ) -> tuple[Any, AsyncGenerator[list[Event], None]]:
        endpoint = _STREAMS[method]
        accepted = await endpoint.accept(self._services, _streamed(request), context_for("", last_event_id))
        if accepted.stream is None:
            raise bad_field("stream", "cannot be turned on for this request")
        return endpoint.chunk, accepted.stream()


def _load_model(settings: Settings) -> ServedModel:
    """Only images need torch. transformers would import it for a tokenizer too, which takes seconds."""
    if open_checkpoint(settings).config.spec.vision or "torch" in sys.modules:
        return ServedModel(settings)
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules["torch"] = None  # type: ignore[assignment]  # This is how Python is told that it is absent.
    try:
        return ServedModel(settings)
    finally:
        del sys.modules["torch"]


async def _follow_adapters(
    follower: Follower, model: ServedModel, engines: EngineClient, background: Background
) -> None:
    """One that the server was started with has to fit, or the start fails."""

    async def take(state: ServerState) -> str:
        model.adapters = state.adapters
        return ""

    state = await follower.peek()
    for adapter in state.adapters.values() if state.revision == 0 else ():
        try:
            await engines.check_adapter(adapter)
        except RequestError as error:
            raise StartupError(f"--lora-modules: {error}") from None
    await follower.join(take)
    background.start(follower.follow())


async def _start_sandbox(model: ServedModel) -> None:
    """Not at once, or its imports would compete with the workers' start and the first answer."""
    await asyncio.sleep(_SANDBOX_DELAY_S)
    await asyncio.to_thread(model.grammars.start)


def _add_handle_methods(endpoint: Endpoint, name: str) -> None:
    async def whole(self: Ingress, request: Any) -> Any:
        with self._service.limiter.entered():
            accepted = await endpoint.accept(self._services, request, RequestContext())
            if endpoint.chunk is None:
                return TypeAdapter(endpoint.reply).validate_python(await accepted.whole())
            if accepted.stream:
                raise bad_field("stream", "is true, so call the method that ends in _stream")
            return _as_model(endpoint.reply, await accepted.whole())

    async def stream(self: Ingress, request: Any) -> AsyncIterator[Any]:
        async with aclosing(self.with_event_ids(f"{name}_stream", None, request)) as events:
            async for _, chunk in events:
                yield chunk

    whole.__name__ = name
    stream.__name__ = f"{name}_stream"
    for method in (whole, stream) if endpoint.chunk else (whole,):
        setattr(Ingress, method.__name__, method)


def _add_control_method(route: Route) -> None:
    async def method(self: Ingress, body: Any = None, /, **named: Any) -> Any:
        """It takes the route's arguments by name, or as one dict.

        `update_weights` also takes named tensors.
        """
        is_tensors = route.method == "update_weights" and not (body is None or "update_info" in body)
        given = {"tensors": body} if is_tensors else {"method": body} if isinstance(body, str) else body or {}
        return await self._controls.run(route, {**given, **named})

    method.__name__ = route.method
    setattr(Ingress, route.method, method)


for _route in ROUTES:
    _add_control_method(_route)
for _endpoint in ENDPOINTS:
    if _endpoint.method:
        _add_handle_methods(_endpoint, _endpoint.method)


class _Unparsed:
    """JSON that unpickles as a pydantic model.

    So the caller builds the model, which is ten times as large.
    """

    def __init__(self, kind: type[BaseModel], text: bytes) -> None:
        self._kind = kind
        self._text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return self._kind.model_validate_json, (self._text,)


def _as_model(kind: type[_Model], body: Json | bytes) -> _Model:
    return cast(_Model, _Unparsed(kind, dumps(body)))


def _streamed(request: Any) -> Any:
    if isinstance(request, BaseModel):
        return request.model_copy(update={"stream": True})
    return {**request, "stream": True} if isinstance(request, Mapping) else request
