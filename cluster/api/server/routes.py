"""The HTTP routes."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from seriatim.cluster.api.endpoints import ROUTES, Endpoint, Services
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
from seriatim.cluster.protocol.errors import RequestError


def _add_endpoint(app: FastAPI, services: Services, path: str, endpoint: Endpoint) -> None:
    async def route(http: Request) -> Response:
        accepted = await endpoint.accept(services, await read_json(http), context_of(http))
        headers = naming(accepted.ignored_fields)
        if accepted.stream:
            return EventStream(accepted.stream(), headers, named=endpoint.names_events)
        reply = await accepted.whole()
        if endpoint.chunk:
            return LargeJson(reply, headers)
        # A rendered tool's schema may hold integers that orjson cannot write.
        return Response(await asyncio.to_thread(json.dumps, reply), 200, headers, "application/json")

    name = endpoint.method or path.strip("/")
    post = app.post(path, name=name, response_model=endpoint.reply, openapi_extra=takes(*endpoint.bodies))
    post(route)


def build_routes(services: Services, scrape: Callable[[], Awaitable[bytes]]) -> FastAPI:
    service = services.core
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
        expose_headers=["X-Request-ID", "Request-ID", "Retry-After", "X-Should-Retry", IGNORED_FIELDS_HEADER],
    )

    for path, endpoint in ROUTES.items():
        _add_endpoint(app, services, path, endpoint)
    add_response_routes(app, services.responses)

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
        kinds = dict.fromkeys(kind for endpoint in ROUTES.values() for kind in endpoint.bodies)
        _, bodies = models_json_schema([(kind, "validation") for kind in kinds], ref_template=REFERENCE)
        app.openapi()["components"]["schemas"].update(bodies["$defs"])
    return app
