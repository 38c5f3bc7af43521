"""The middleware that every HTTP request passes."""

import re
from contextlib import ExitStack

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seriatim.cluster.api.common.service import Service, as_request_error
from seriatim.cluster.api.control.service import ROUTES
from seriatim.cluster.api.server.http import check_size, error_body, is_anthropic, json_reply
from seriatim.cluster.api.server.uploads import Uploads
from seriatim.cluster.protocol.errors import CLIENT_LEFT
from seriatim.cluster.runtime.log import logger, request_id, set_request_id

_OPEN = ("/health", "/ping")
_NO_WORK = ("/cancel", *(route.path for route in ROUTES))


def _plain(scope: Scope) -> Scope:
    """With HEAD as GET, whose body the server leaves out, and with no doubled or final slash.

    A model's name may have those, since it may be a folder's.
    """
    path = scope["path"]
    if not path.partition("/v1/models/")[2]:
        path = re.sub("/+", "/", path).removesuffix("/") or "/"
    method = "GET" if scope["method"] == "HEAD" else scope["method"]
    return {**scope, "path": path, "method": method, "tenant": ""}


class RequestMiddleware:
    """Checks the API key, the stated size and the concurrency limit, and counts the response."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._uploads = Uploads(len(service.keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope = _plain(scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        headers = dict(scope["headers"])
        set_request_id(headers.get(b"x-request-id", b"").decode("latin-1"))  # The client's, or Serve's.
        # Anthropic's clients look for the id under this name.
        own_headers = [(b"request-id", request_id().encode())] if is_anthropic(scope) else []
        has_begun = False

        async def counted(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                message["headers"] = [*message.get("headers", ()), *own_headers]
                if path not in (*_OPEN, "/metrics"):
                    self._count(scope, message["status"])
            await send(message)

        try:
            with ExitStack() as stack:
                if path not in _OPEN:
                    self._let_in(scope, headers, stack)
                await self._app(scope, stack.enter_context(self._uploads.metered(scope, receive)), counted)
        except Exception as error:  # Serve would log its text.
            failure = scope["failure"] = as_request_error(error)
            if has_begun:
                raise ConnectionAbortedError("the reply could not be finished") from None
            reply = json_reply(error_body(scope, failure), failure.headers, failure.status)
            await reply(scope, receive, counted)

    def _let_in(self, scope: Scope, headers: dict[bytes, bytes], stack: ExitStack) -> None:
        given = headers.get(b"authorization", b""), headers.get(b"x-api-key", b"")
        scope["tenant"] = self._service.keys.tenant_of(*given)
        if (length := headers.get(b"content-length", b"")).isdigit():
            check_size(int(length[:30]))
        # A full server must still let a background response be cancelled, deleted or polled, and a pause end.
        adds_work = scope["method"] == "POST" and not scope["path"].endswith(_NO_WORK)
        if adds_work or b"stream" in scope["query_string"]:
            stack.enter_context(self._service.limiter.entered(scope["tenant"]))

    def _count(self, scope: Scope, status: int) -> None:
        self._service.metrics.count_responses(status)
        if status >= 500:
            logger.error("Answered with status %d", status)
        elif "failure" in scope and scope["failure"].code != CLIENT_LEFT:
            # The path as it was sent may hold a user's text.
            self._service.refusals.note(scope["failure"], getattr(scope.get("route"), "path", "a request"))
