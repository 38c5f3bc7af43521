"""The HTTP routes."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import orjson
from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from seriatim.cluster.api import tokenization
from seriatim.cluster.api.chat import ChatView
from seriatim.cluster.api.chat_types import ChatCompletion, ChatRequest
from seriatim.cluster.api.completion_types import Completion, CompletionRequest
from seriatim.cluster.api.completions import CompletionView
from seriatim.cluster.api.fields import Fields
from seriatim.cluster.api.parsing import decode_json
from seriatim.cluster.api.service import Service
from seriatim.cluster.api.tokenization import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest
from seriatim.cluster.api.view import Json, View
from seriatim.cluster.errors import RequestError, unavailable
from seriatim.cluster.log import logger

IGNORED_FIELDS_HEADER = "X-Seriatim-Ignored-Fields"
MAX_BODY_BYTES = 32 << 20
_REFERENCE = "#/components/schemas/{model}"
_BODIES = (ChatRequest, CompletionRequest, TokenizeTextRequest, TokenizeChatRequest, DetokenizeRequest)


def build_routes(service: Service) -> FastAPI:
    documented = not service.model.settings.disable_fastapi_docs
    app = FastAPI(
        title="Seriatim", version=version("seriatim"), openapi_url="/openapi.json" if documented else None
    )
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    async def generate(http: Request, kind: Any, endpoint: Callable[..., View]) -> Response:
        view, unknown = await service.accept(kind, endpoint, await _read_json(http))
        events = service.events(view)
        if view.streamed:
            return _EventStream(view.stream(events), _naming(unknown))
        return _json(await view.whole(events), _naming(unknown))

    @app.post("/v1/chat/completions", response_model=ChatCompletion, openapi_extra=_takes(ChatRequest))
    async def chat(http: Request) -> Response:
        return await generate(http, ChatRequest, ChatView)

    @app.post("/v1/completions", response_model=Completion, openapi_extra=_takes(CompletionRequest))
    async def completions(http: Request) -> Response:
        return await generate(http, CompletionRequest, CompletionView)

    @app.post("/tokenize", openapi_extra=_takes(TokenizeTextRequest, TokenizeChatRequest))
    async def tokenize(http: Request) -> Response:
        body = await _read_json(http)
        is_chat = isinstance(body, dict) and body.get("messages") is not None
        kind: Any = TokenizeChatRequest if is_chat else TokenizeTextRequest
        reply, unknown = await service.accept(kind, tokenization.tokenize, body)
        return _json(reply, _naming(unknown))

    @app.post("/detokenize", openapi_extra=_takes(DetokenizeRequest))
    async def detokenize(http: Request) -> Response:
        reply, unknown = await service.accept(
            DetokenizeRequest, tokenization.detokenize, await _read_json(http)
        )
        return _json(reply, _naming(unknown))

    @app.get("/v1/models")
    async def models() -> Response:
        return _json(service.model.listing())

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.model.check_name(name)
        listing = service.model.listing()
        return _json(next((card for card in listing["data"] if card["id"] == name), listing))

    @app.get("/health")
    async def health() -> Response:
        if failure := await service.source.failure():
            raise unavailable(failure)
        return Response()

    if documented:
        _, bodies = models_json_schema([(kind, "validation") for kind in _BODIES], ref_template=_REFERENCE)
        app.openapi()["components"]["schemas"].update(bodies["$defs"])
    return app


def _takes(*kinds: type[Fields]) -> Json:
    """Routes read their own bodies, to word their own errors, so FastAPI has to be told of them."""
    schema = {"anyOf": [{"$ref": _REFERENCE.format(model=kind.__name__)} for kind in kinds]}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _read_json(http: Request) -> Any:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise RequestError(f"the body is larger than {MAX_BODY_BYTES} bytes", status=413)
    return decode_json(bytes(body))


def _naming(unknown: list[str]) -> dict[str, str]:
    return (
        {IGNORED_FIELDS_HEADER: ", ".join(quote(name, safe="[]")[:200] for name in unknown)}
        if unknown
        else {}
    )


def _json(body: Json, headers: Mapping[str, str] | None = None, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, HTTPException):
        return RequestError(error.detail, status=error.status_code)
    logger.error("A request failed unexpectedly", exc_info=error)
    return RequestError(
        f"internal error ({type(error).__name__}); the server's log has the details", status=500
    )


async def _error_response(http: Request, error: Exception) -> Response:
    failure = _as_request_error(error)
    return _json(failure.body(), getattr(error, "headers", None), failure.status)


class _EventStream(Response):
    """Server-sent events. The status waits for the first chunk, so an early failure is not inside a 200."""

    def __init__(self, chunks: AsyncGenerator[list[Json], None], headers: Mapping[str, str]) -> None:
        self._chunks, self.status_code, self.background = chunks, 200, None
        self.media_type = "text/event-stream"
        self.init_headers({**headers, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(chunks: list[Json]) -> None:
            body = b"".join(b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks)
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async with aclosing(self._chunks):  # Serve cancels us on a disconnect, and this frees the request.
            first = await anext(self._chunks)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await write(first)
            try:
                async for chunks in self._chunks:
                    await write(chunks)
            except Exception as error:
                await write([_as_request_error(error).body()])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
