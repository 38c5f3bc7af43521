"""The HTTP routes."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from seriatim.cluster.api import tokenization
from seriatim.cluster.api.chat.handler import ChatHandler
from seriatim.cluster.api.chat.protocol import ChatCompletion, ChatRequest
from seriatim.cluster.api.common.choices import ChoicesHandler
from seriatim.cluster.api.common.service import Service
from seriatim.cluster.api.completions.handler import CompletionHandler
from seriatim.cluster.api.completions.protocol import Completion, CompletionRequest
from seriatim.cluster.api.generate.handler import GenerateHandler
from seriatim.cluster.api.generate.protocol import GenerateRequest, GenerateResponse
from seriatim.cluster.api.generate.render import render_chat, render_completions
from seriatim.cluster.api.responses.protocol import ResponsesRequest
from seriatim.cluster.api.responses.service import ResponsesService
from seriatim.cluster.api.server.http import (
    IGNORED_FIELDS_HEADER,
    REFERENCE,
    EventStream,
    LargeJson,
    context_of,
    error_response,
    json_reply,
    naming,
    read_json,
    takes,
)
from seriatim.cluster.api.server.middleware import RequestMiddleware
from seriatim.cluster.api.server.responses_routes import add_response_routes
from seriatim.cluster.api.tokenization import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest
from seriatim.cluster.protocol.errors import RequestError

_BODIES = (
    ChatRequest,
    ResponsesRequest,
    CompletionRequest,
    GenerateRequest,
    TokenizeTextRequest,
    TokenizeChatRequest,
    DetokenizeRequest,
)


def build_routes(
    service: Service, responses: ResponsesService, scrape: Callable[[], Awaitable[bytes]]
) -> FastAPI:
    settings = service.model.settings
    documented = not settings.disable_fastapi_docs
    app = FastAPI(
        title="Seriatim", version=version("seriatim"), openapi_url="/openapi.json" if documented else None
    )
    app.state.has_event_ids = settings.enable_event_ids
    for kind in (RequestError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, error_response)
    app.add_middleware(RequestMiddleware, service)
    app.add_middleware(  # Outermost, since a preflight has no key, and a page must be able to read a refusal.
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=[method.upper() for method in settings.allowed_methods],
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
        allow_private_network=True,
        expose_headers=["X-Request-ID", "Retry-After", "X-Should-Retry", IGNORED_FIELDS_HEADER],
    )

    async def generate(http: Request, kind: Any, endpoint: Callable[..., ChoicesHandler]) -> Response:
        handler, unknown = await service.accept(kind, endpoint, await read_json(http), context_of(http))
        events = service.events(handler)
        if handler.streamed:
            return EventStream(handler.stream(events), naming(unknown))
        return LargeJson(await handler.whole(events), naming(unknown))

    @app.post("/v1/chat/completions", response_model=ChatCompletion, openapi_extra=takes(ChatRequest))
    async def chat(http: Request) -> Response:
        return await generate(http, ChatRequest, ChatHandler)

    @app.post("/v1/completions", response_model=Completion, openapi_extra=takes(CompletionRequest))
    async def completions(http: Request) -> Response:
        return await generate(http, CompletionRequest, CompletionHandler)

    @app.post("/inference/v1/generate", response_model=GenerateResponse, openapi_extra=takes(GenerateRequest))
    async def generate_tokens(http: Request) -> Response:
        return await generate(http, GenerateRequest, GenerateHandler)

    async def render(http: Request, kind: Any, endpoint: Callable[..., Any]) -> Response:
        """A tool's schema may hold integers that orjson cannot write."""
        body, unknown = await service.accept(kind, endpoint, await read_json(http), context_of(http))
        return Response(await asyncio.to_thread(json.dumps, body), 200, naming(unknown), "application/json")

    @app.post("/v1/chat/completions/render", response_model=GenerateRequest, openapi_extra=takes(ChatRequest))
    async def chat_render(http: Request) -> Response:
        return await render(http, ChatRequest, render_chat)

    @app.post(
        "/v1/completions/render", response_model=list[GenerateRequest], openapi_extra=takes(CompletionRequest)
    )
    async def completions_render(http: Request) -> Response:
        return await render(http, CompletionRequest, render_completions)

    add_response_routes(app, responses)

    @app.post("/tokenize", openapi_extra=takes(TokenizeTextRequest, TokenizeChatRequest))
    async def tokenize(http: Request) -> Response:
        body = await read_json(http)
        is_chat = isinstance(body, dict) and body.get("messages") is not None
        kind: Any = TokenizeChatRequest if is_chat else TokenizeTextRequest
        reply, unknown = await service.accept(kind, tokenization.tokenize, body, context_of(http))
        return json_reply(reply, naming(unknown))

    @app.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(http: Request) -> Response:
        reply, unknown = await service.accept(
            DetokenizeRequest, tokenization.detokenize, await read_json(http), context_of(http)
        )
        return json_reply(reply, naming(unknown))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_reply(service.model.listing())

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.model.check_name(name)
        listing = service.model.listing()
        return json_reply(next((card for card in listing["data"] if card["id"] == name), listing))

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        return json_reply(service.health())

    @app.get("/version")
    async def own_version() -> Response:
        return json_reply({"version": app.version})

    @app.get("/load")
    async def load() -> Response:
        return json_reply({"server_load": service.limiter.num_requests})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(await scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    if documented:
        _, bodies = models_json_schema([(kind, "validation") for kind in _BODIES], ref_template=REFERENCE)
        app.openapi()["components"]["schemas"].update(bodies["$defs"])
    return app
