"""The HTTP routes under /v1/responses."""

from typing import Annotated

from fastapi import FastAPI, Query, Request, Response

from seriatim.cluster.api import responses_types
from seriatim.cluster.api.http import EventStream, json_reply, naming, read_json, takes
from seriatim.cluster.api.responses_service import ResponsesService


def add_response_routes(app: FastAPI, responses: ResponsesService) -> None:
    reply = responses_types.Response

    @app.post("/v1/responses", response_model=reply, openapi_extra=takes(responses_types.ResponsesRequest))
    async def create(http: Request) -> Response:
        view, unknown = await responses.accept(await read_json(http))
        if view.streamed:
            return EventStream(responses.stream(view), naming(unknown), named=True)
        return json_reply(await responses.whole(view), naming(unknown))

    @app.get("/v1/responses/{response_id}", response_model=reply)
    async def retrieve(
        response_id: str, stream: bool = False, starting_after: Annotated[int, Query(ge=-1, le=2**31)] = -1
    ) -> Response:
        if stream:
            return EventStream(responses.resume(response_id, starting_after), {}, named=True)
        return json_reply(await responses.retrieve(response_id))

    @app.post("/v1/responses/{response_id}/cancel", response_model=reply)
    async def cancel(response_id: str) -> Response:
        return json_reply(await responses.cancel(response_id))

    @app.delete("/v1/responses/{response_id}")
    async def delete(response_id: str) -> Response:
        return json_reply(await responses.delete(response_id))
