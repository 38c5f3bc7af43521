"""The HTTP routes of stored responses, under /v1/responses/."""

import re
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request, Response

from seriatim.cluster.api.common.event_ids import HEADER, read_event_id
from seriatim.cluster.api.responses import protocol
from seriatim.cluster.api.responses.service import ResponsesService
from seriatim.cluster.api.server.http import (
    EventStream,
    LargeJson,
    json_reply,
)


def _number_of(event_id: str) -> int:
    """The sequence number of an event from either route that streams a background response."""
    if re.fullmatch("[0-9]{1,10}", event_id):
        return int(event_id)
    return (read_event_id(event_id).counts[0] or 0) - 1


def add_response_routes(app: FastAPI, responses: ResponsesService) -> None:
    reply = protocol.Response

    @app.get("/v1/responses/{response_id}", response_model=reply)
    async def retrieve(
        http: Request,
        response_id: str,
        stream: bool = False,
        starting_after: Annotated[int, Query(ge=-1, le=2**31)] = -1,
    ) -> Response:
        tenant = http.scope["tenant"]
        if not stream:
            return LargeJson(await responses.retrieve(tenant, response_id))
        if last_id := http.headers.get(HEADER, "").strip():
            starting_after = _number_of(last_id)
        return EventStream(responses.resume(tenant, response_id, starting_after), {}, named=True)

    @app.get("/v1/responses/{response_id}/input_items", response_model=protocol.ItemList)
    async def input_items(
        http: Request,
        response_id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        return LargeJson(await responses.input_items(http.scope["tenant"], response_id, after, limit, order))

    @app.post("/v1/responses/{response_id}/cancel", response_model=reply)
    async def cancel(http: Request, response_id: str) -> Response:
        return json_reply(await responses.cancel(http.scope["tenant"], response_id))

    @app.delete("/v1/responses/{response_id}")
    async def delete(http: Request, response_id: str) -> Response:
        return json_reply(await responses.delete(http.scope["tenant"], response_id))
