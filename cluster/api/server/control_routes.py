"""The HTTP routes that pause a server, and change its weights or adapters."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from seriatim.cluster.api.control.service import ROUTES, Controls, Route
from seriatim.cluster.api.server.http import json_reply, read_json
from seriatim.cluster.protocol.errors import RequestError


async def _arguments(http: Request) -> dict[str, Any]:
    """Clients put some in the query and some in the body, and often send no body at all."""
    query = http.query_params
    given: dict[str, Any] = {**query, **({"tags": query.getlist("tags")} if "tags" in query else {})}
    if http.headers.get("content-length", "0") == "0" and "transfer-encoding" not in http.headers:
        return given
    if not isinstance(body := await read_json(http), Mapping | None):
        raise RequestError("the body must be a JSON object")
    return given | dict(body or {})


def _add_route(app: FastAPI, controls: Controls, route: Route) -> None:
    async def answer(http: Request) -> Response:
        controls.check_on(route)
        reply = await controls.run(route, await _arguments(http))
        return PlainTextResponse(reply) if isinstance(reply, str) else json_reply(reply)

    app.add_api_route(route.path, answer, methods=[route.verb], name=route.method, include_in_schema=False)


def add_control_routes(app: FastAPI, controls: Controls) -> None:
    """One that is off says which flag turns it on."""
    for route in ROUTES:
        _add_route(app, controls, route)
