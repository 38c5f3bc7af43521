"""Reading bodies, and writing replies, errors and event streams."""

import asyncio
import email.message
import re
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from seriatim.cluster.api.common.event_ids import HEADER, Event, context_for
from seriatim.cluster.api.common.service import as_request_error
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.fields import Fields
from seriatim.cluster.api.inputs.parsing import MAX_BODY_BYTES, decode_json
from seriatim.cluster.api.messages.errors import PATH as MESSAGES_PATH
from seriatim.cluster.api.messages.errors import anthropic_error
from seriatim.cluster.api.server.keep_alive import StreamWriter
from seriatim.cluster.protocol.errors import CLIENT_LEFT, RequestError, bad_field
from seriatim.cluster.protocol.json_text import Json, dumps, pieces_of
from seriatim.cluster.runtime.proxy.direct_server import IS_DIRECT

IGNORED_FIELDS_HEADER = "X-Seriatim-Ignored-Fields"
_CODINGS = ("gzip", "x-gzip", "deflate")
_MESSAGE_BYTES = 1 << 20
REFERENCE = "#/components/schemas/{model}"


def takes(*kinds: type[Fields]) -> Json:
    """Routes read their own bodies, to word their own errors, so FastAPI has to be told of them."""
    schema = {"anyOf": [{"$ref": REFERENCE.format(model=kind.__name__)} for kind in kinds]}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise RequestError(f"the body is larger than {MAX_BODY_BYTES} bytes", status=413)


def context_of(http: Request) -> RequestContext:
    context = context_for(http.scope["tenant"], http.headers.get(HEADER))
    return replace(context, is_direct=IS_DIRECT in http.scope)


async def read_json(http: Request) -> Any:
    coding = http.headers.get("content-encoding", "identity").strip().lower()
    if coding not in ("", "identity", *_CODINGS):
        problem = f"the body's Content-Encoding must be {', '.join(_CODINGS)} or none"
        raise RequestError(problem, status=415, code="unsupported_media_type")
    body = bytearray()
    try:
        async for part in http.stream():
            body += part
            check_size(len(body))
    except ClientDisconnect:
        raise RequestError("the client left before its body had come", code=CLIENT_LEFT) from None
    data = await asyncio.to_thread(_inflated, body) if coding in _CODINGS else bytes(body)
    http.scope["count_held_bytes"](len(data) - len(body))
    return decode_json(data, _charset(http.headers.get("content-type", "")))


def _inflated(body: bytearray) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS + 32)  # It tells gzip from deflate by the header.
    try:
        data = inflater.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        problem = f"the body does not have its Content-Encoding: {error}"
        raise RequestError(problem, code="invalid_json") from None
    check_size(len(data))
    return data


def _charset(content_type: str) -> str | None:
    """None for Unicode, whose form JSON shows by itself. Java's older clients send Latin-1."""
    header = email.message.Message()
    header["content-type"] = content_type
    name = header.get_content_charset("utf-8")
    if name.startswith(("utf", "us-ascii", "ascii")):
        return None
    if not re.fullmatch(r"iso-?8859-?([1-9]|15)|latin-?1|(windows-|cp)125\d", name):
        raise RequestError("the body's charset must be UTF-8", status=415, code="unsupported_media_type")
    return name


def naming(unknown: list[str]) -> dict[str, str]:
    return (
        {IGNORED_FIELDS_HEADER: ", ".join(quote(name, safe="[]")[:200] for name in unknown)}
        if unknown
        else {}
    )


def json_reply(body: Json, headers: Mapping[str, str] | None = None, status: int = 200) -> Response:
    return Response(dumps(body), status, headers, "application/json")


def is_anthropic(scope: Scope) -> bool:
    """Whether the request is one of Anthropic's clients', which name their version on every route."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path.startswith(MESSAGES_PATH) or any(name == b"anthropic-version" for name, _ in scope["headers"])


def error_body(scope: Scope, error: RequestError) -> Json:
    return anthropic_error(error) if is_anthropic(scope) else error.body()


async def error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        failure = _no_such_route(http, error)
    elif isinstance(error, RequestValidationError):  # Of a query, since routes read their own bodies.
        failure = bad_field(str(error.errors()[0]["loc"][-1]), error.errors()[0]["msg"].lower())
    else:
        failure = as_request_error(error)
    http.scope["failure"] = failure  # For the log.
    return json_reply(error_body(http.scope, failure), getattr(error, "headers", None), failure.status)


def _no_such_route(http: Request, error: HTTPException) -> RequestError:
    path = http.scope["path"][:200]
    if error.status_code == 405:
        problem = f"{path} does not take {http.method}; it takes {(error.headers or {}).get('Allow')}"
        return RequestError(problem, status=405, code="method_not_allowed")
    hint = "" if "/v1/" in path else ". An OpenAI client's base URL ends in /v1"
    if f"/v1{MESSAGES_PATH}" in path:
        hint = ". An Anthropic client's base URL does not end in /v1"
    return RequestError(f"there is no route {path}{hint}", status=error.status_code, code="unknown_url")


async def _send_body(send: Send, pieces: Iterable[bytes], is_last: bool) -> None:
    """In messages of a bounded size, since Serve copies each one several times on its way."""
    body = bytearray()
    for piece in pieces:
        body += piece
        while len(body) > _MESSAGE_BYTES:
            await send(
                {"type": "http.response.body", "body": bytes(body[:_MESSAGE_BYTES]), "more_body": True}
            )
            del body[:_MESSAGE_BYTES]
            await asyncio.sleep(0.001)  # Or Serve would take all of them as one.
    await send({"type": "http.response.body", "body": bytes(body), "more_body": not is_last})


class LargeJson(Response):
    """A JSON reply that is never held as one string, and lets go of each piece once it is sent."""

    media_type = "application/json"

    def __init__(self, body: Json, headers: Mapping[str, str] | None = None) -> None:
        self._pieces = deque(pieces_of(body))
        self.status_code = 200
        self.background = None
        self.init_headers({**(headers or {}), "Content-Length": str(sum(map(len, self._pieces)))})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await _send_body(send, (self._pieces.popleft() for _ in range(len(self._pieces))), is_last=True)


class EventStream(Response):
    """Server-sent events. The status waits for the first chunk, so an early failure is not inside a 200.

    It waits no longer than the first keep-alive comment does. The events of Responses and Messages are
    `named` by their type, and have a last one of their own in place of [DONE].
    """

    media_type = "text/event-stream"

    def __init__(
        self, batches: AsyncGenerator[list[Event], None], headers: Mapping[str, str], named: bool = False
    ) -> None:
        self._batches = batches
        self._named = named
        self.status_code = 200
        self.background = None
        self.init_headers({**headers, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_ids = scope["app"].state.has_event_ids
        begin = partial(send, {"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # Serve cancels us on a disconnect, and closing the batches frees the request.
        with closing(StreamWriter(begin, partial(_send_body, send, is_last=False), has_ids)) as writer:
            try:
                async with aclosing(self._batches):
                    async for events in self._batches:
                        await writer.write(self._pieces(events, has_ids) if events else None)
            except Exception as error:
                await writer.stop_comments()
                if not writer.has_begun:
                    raise
                failure = Event(None, error_body(scope, as_request_error(error)))
                await writer.write(self._pieces([failure], has_ids))
            await writer.stop_comments()
            await writer.write(None)
        await _send_body(send, [] if self._named else [b"data: [DONE]\n\n"], is_last=True)

    def _pieces(self, events: list[Event], has_ids: bool) -> Iterator[bytes]:
        for event_id, data in events:
            if isinstance(data, bytes):
                yield (
                    b"id: %b\ndata: %b\n\n" % (event_id.encode(), data)
                    if event_id and has_ids
                    else b"data: %b\n\n" % data
                )
                continue
            name = f"event: {data.get('type', 'error')}\n" if self._named else ""
            yield (f"{name}id: {event_id}\ndata: " if event_id and has_ids else f"{name}data: ").encode()
            yield from pieces_of(data)
            yield b"\n\n"
