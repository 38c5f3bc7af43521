"""The Ingress deployment. Its public methods are the handle API."""

import asyncio
import gc
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar, cast

import ray
from fastapi import FastAPI
from pydantic import BaseModel
from ray import serve

from seriatim.cluster.api.chat.handler import ChatHandler
from seriatim.cluster.api.chat.protocol import ChatCompletion, ChatCompletionChunk, ChatRequest
from seriatim.cluster.api.common.choices import ChoicesHandler
from seriatim.cluster.api.common.event_ids import Event, context_for
from seriatim.cluster.api.common.handler import Handler, Json
from seriatim.cluster.api.common.service import Service
from seriatim.cluster.api.completions.handler import CompletionHandler
from seriatim.cluster.api.completions.protocol import Completion, CompletionRequest
from seriatim.cluster.api.generate.handler import GenerateHandler
from seriatim.cluster.api.generate.protocol import GenerateRequest, GenerateResponse
from seriatim.cluster.api.generate.render import render_chat, render_completions
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.responses.protocol import Response, ResponseEvent, ResponsesRequest
from seriatim.cluster.api.responses.service import ResponsesService
from seriatim.cluster.api.server.routes import build_routes
from seriatim.cluster.client.engine_client import EngineClient
from seriatim.cluster.client.routing.router import EngineRouter
from seriatim.cluster.client.routing.serve_replicas import ServeReplicas
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.deploy.metrics_exporter import Exporter
from seriatim.cluster.metrics.incidents import Incidents
from seriatim.cluster.output.receiver import RayActors, Receiver
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.protocol.json_text import dumps
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.runtime.log import logger, withhold_error_text
from seriatim.cluster.runtime.proxy.installer import GuardInstaller
from seriatim.cluster.runtime.serve_internals import keep_replica_on_loopback, when_draining

_Handler = TypeVar("_Handler", bound=Handler)
_Model = TypeVar("_Model", bound=BaseModel)
_STREAMS: dict[str, tuple[Any, Callable[..., ChoicesHandler], type[BaseModel]]] = {
    "chat_stream": (ChatRequest, ChatHandler, ChatCompletionChunk),
    "completions_stream": (CompletionRequest, CompletionHandler, Completion),
    "generate_stream": (GenerateRequest, GenerateHandler, GenerateResponse),
}
# Each token makes a few tuples that live until it is sent. At Python's 700, the collector walks them often.
_YOUNG_OBJECTS = 50_000


class Ingress:
    async def __init__(self, settings: Settings, engine: Any, store: Any, ledger: Any) -> None:  # type: ignore[misc]
        """Serve awaits it."""
        keep_replica_on_loopback()
        gc.set_threshold(_YOUNG_OBJECTS)
        logger.setLevel(settings.log_level.upper())
        for each in (self._keeps_line, withhold_error_text):  # Serve logs what a handle's call raises.
            logging.getLogger("ray.serve").addFilter(each)
        incidents = Incidents()
        receiver = Receiver(RayActors(), settings.health_timeout_s, incidents)
        model = await asyncio.to_thread(ServedModel, settings)
        await asyncio.to_thread(model.grammars.start)
        await engine.status.remote()  # It also gives the handle its router, which lists the replicas.
        router = EngineRouter(ServeReplicas(engine), model.config_hash, settings, model.limit_length)
        await router.ready()  # No route is served until the model can answer.
        self._service = Service(model, EngineClient(router, receiver, incidents, settings, _count_cores()))
        name = serve.get_replica_context().replica_tag
        self._exporter = Exporter(name, self._service, router, incidents, ledger)
        self._background, self._draining = Background(), list[asyncio.Task[None]]()
        installer = GuardInstaller(serve.get_replica_context().app_name)
        await installer.start()
        self._background.start(installer.follow())
        when_draining(lambda: self._drain(settings.shutdown_timeout))
        self._responses = ResponsesService(
            self._service, lambda name, *given: getattr(store, name).remote(*given)
        )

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
        """Serve awaits it once every connection has ended. Background responses may not have."""
        await asyncio.gather(*getattr(self, "_draining", ()))
        if hasattr(self, "_exporter"):
            await self._exporter.report()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self._service, self._responses, self._exporter.scrape)

    async def chat(self, request: ChatRequest | Mapping[str, Any]) -> ChatCompletion:
        return _as_model(ChatCompletion, await self._whole(ChatRequest, ChatHandler, request))

    async def chat_stream(
        self, request: ChatRequest | Mapping[str, Any]
    ) -> AsyncIterator[ChatCompletionChunk]:
        async with aclosing(self.with_event_ids("chat_stream", None, request)) as events:
            async for _, chunk in events:
                yield chunk

    async def completions(self, request: CompletionRequest | Mapping[str, Any]) -> Completion:
        return _as_model(Completion, await self._whole(CompletionRequest, CompletionHandler, request))

    async def completions_stream(
        self, request: CompletionRequest | Mapping[str, Any]
    ) -> AsyncIterator[Completion]:
        async with aclosing(self.with_event_ids("completions_stream", None, request)) as events:
            async for _, chunk in events:
                yield chunk

    async def generate(self, request: GenerateRequest | Mapping[str, Any]) -> GenerateResponse:
        return _as_model(GenerateResponse, await self._whole(GenerateRequest, GenerateHandler, request))

    async def generate_stream(
        self, request: GenerateRequest | Mapping[str, Any]
    ) -> AsyncIterator[GenerateResponse]:
        async with aclosing(self.with_event_ids("generate_stream", None, request)) as events:
            async for _, chunk in events:
                yield chunk

    async def render_chat(self, request: ChatRequest | Mapping[str, Any]) -> GenerateRequest:
        with self._service.limiter.entered():
            body, _ = await self._service.accept(ChatRequest, render_chat, request, RequestContext())
        return GenerateRequest.model_validate(body)

    async def render_completions(
        self, request: CompletionRequest | Mapping[str, Any]
    ) -> list[GenerateRequest]:
        with self._service.limiter.entered():
            bodies, _ = await self._service.accept(
                CompletionRequest, render_completions, request, RequestContext()
            )
        return list(map(GenerateRequest.model_validate, bodies))

    async def responses(self, request: ResponsesRequest | Mapping[str, Any]) -> Response:
        with self._service.limiter.entered():
            handler, _ = await self._responses.accept(request, RequestContext())
            return _as_model(Response, await self._responses.whole(_unstreamed(handler)))

    async def responses_stream(
        self, request: ResponsesRequest | Mapping[str, Any]
    ) -> AsyncIterator[ResponseEvent]:
        async with aclosing(self.with_event_ids("responses_stream", None, request)) as events:
            async for _, event in events:
                yield event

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
                kind, batches = ResponseEvent, self._stored_events(last_event_id, *arguments, **named)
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
        context = context_for("", last_event_id)
        if method == "responses_stream":
            response, _ = await self._responses.accept(_streamed(request), context)
            return ResponseEvent, self._responses.stream(response)
        kind, endpoint, chunk_kind = _STREAMS[method]
        handler, _ = await self._service.accept(kind, endpoint, _streamed(request), context)
        return chunk_kind, handler.stream(self._service.events(handler))

    async def _whole(self, kind: Any, endpoint: Callable[..., ChoicesHandler], request: Any) -> Json:
        with self._service.limiter.entered():
            handler, _ = await self._service.accept(kind, endpoint, request, RequestContext())
            return await handler.whole(self._service.events(_unstreamed(handler)))


class _Unparsed:
    """JSON that unpickles as a pydantic model.

    So the caller builds the model, which is ten times as large.
    """

    def __init__(self, kind: type[BaseModel], text: bytes) -> None:
        self._kind = kind
        self._text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return self._kind.model_validate_json, (self._text,)


def _as_model(kind: type[_Model], body: Json) -> _Model:
    return cast(_Model, _Unparsed(kind, dumps(body)))


def _count_cores() -> int:
    """Those that Ray has on this node, which follows a container's limit."""
    here = ray.get_runtime_context().get_node_id()
    return max(1, *(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["NodeID"] == here))


def _unstreamed(handler: _Handler) -> _Handler:
    if handler.streamed:
        raise bad_field("stream", "is true, so call the method that ends in _stream")
    return handler


def _streamed(request: Any) -> Any:
    if isinstance(request, BaseModel):
        return request.model_copy(update={"stream": True})
    return {**request, "stream": True} if isinstance(request, Mapping) else request
