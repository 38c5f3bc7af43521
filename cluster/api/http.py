"""Reading bodies, and writing replies, errors and event streams."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

import orjson
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from seriatim.cluster.api.fields import Fields
from seriatim.cluster.api.parsing import decode_json
from seriatim.cluster.api.service import as_request_error
from seriatim.cluster.api.view import Json
from seriatim.cluster.errors import RequestError, bad_field

IGNORED_FIELDS_HEADER = "X-Seriatim-Ignored-Fields"
MAX_BODY_BYTES = 32 << 20
REFERENCE = "#/components/schemas/{model}"


def takes(*kinds: type[Fields]) -> Json:
    """Routes read their own bodies, to word their own errors, so FastAPI has to be told of them."""
    schema = {"anyOf": [{"$ref": REFERENCE.format(model=kind.__name__)} for kind in kinds]}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise RequestError(f"the body is larger than {MAX_BODY_BYTES} bytes", status=413)


async def read_json(http: Request) -> Any:
    body = bytearray()
    try:
        async for part in http.stream():
            body += part
            check_size(len(body))
    except ClientDisconnect:
        raise RequestError("the client left before its body had come") from None
    return decode_json(bytes(body))


def naming(unknown: list[str]) -> dict[str, str]:
    return (
        {IGNORED_FIELDS_HEADER: ", ".join(quote(name, safe="[]")[:200] for name in unknown)}
        if unknown
        else {}
    )


def json_reply(body: Json, headers: Mapping[str, str] | None = None, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


async def error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        failure = RequestError(error.detail, status=error.status_code)
    elif isinstance(error, RequestValidationError):  # Of a query, since routes read their own bodies.
        failure = bad_field(str(error.errors()[0]["loc"][-1]), error.errors()[0]["msg"].lower())
    else:
        failure = as_request_error(error)
    return json_reply(failure.body(), getattr(error, "headers", None), failure.status)


class EventStream(Response):
    """Server-sent events. The status waits for the first chunk, so an early failure is not inside a 200.

    Those of Responses are `named` by their type, and have a last event of their own in place of [DONE].
    """

    def __init__(
        self, chunks: AsyncGenerator[list[Json], None], headers: Mapping[str, str], named: bool = False
    ) -> None:
        self._named = named
        self._chunks, self.status_code, self.background = chunks, 200, None
        self.media_type = "text/event-stream"
        self.init_headers({**headers, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(chunks: list[Json]) -> None:
            body = b"".join(map(self._written, chunks))
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async with aclosing(self._chunks):  # Serve cancels us on a disconnect, and this frees the request.
            first = await anext(self._chunks)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await write(first)
            try:
                async for chunks in self._chunks:
                    await write(chunks)
            except Exception as error:
                await write([as_request_error(error).body()])
        await send({"type": "http.response.body", "body": b"" if self._named else b"data: [DONE]\n\n"})

    def _written(self, chunk: Json) -> bytes:
        name = b"event: %b\n" % chunk.get("type", "error").encode() if self._named else b""
        return b"%bdata: %b\n\n" % (name, orjson.dumps(chunk))
