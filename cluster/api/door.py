"""What every HTTP request passes before its body is read: the key, the stated size, and the gate."""

from contextlib import ExitStack

from starlette.types import ASGIApp, Receive, Scope, Send

from seriatim.cluster.api.gate import Gate
from seriatim.cluster.api.http import check_size, json_reply
from seriatim.cluster.api.keys import ApiKeys
from seriatim.cluster.api.uploads import Uploads
from seriatim.cluster.errors import RequestError


class Door:
    def __init__(self, app: ASGIApp, keys: ApiKeys, gate: Gate) -> None:
        self._app, self._keys, self._gate = app, keys, gate
        self._uploads = Uploads()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            try:
                if scope["type"] == "http":
                    self._let_in(scope, stack)
                    receive = stack.enter_context(self._uploads.metered(receive))
            except RequestError as error:
                await json_reply(error.body(), error.headers, error.status)(scope, receive, send)
            else:
                await self._app(scope, receive, send)

    def _let_in(self, scope: Scope, stack: ExitStack) -> None:
        if scope["path"] == scope.get("root_path", "") + "/health":
            return
        headers = dict(scope["headers"])
        self._keys.check(headers.get(b"authorization", b""))
        if (length := headers.get(b"content-length", b"")).isdigit():
            check_size(int(length[:30]))
        # A full server must still let a background response be cancelled, deleted or polled.
        adds_work = scope["method"] == "POST" and not scope["path"].endswith("/cancel")
        if adds_work or b"stream" in scope["query_string"]:
            stack.enter_context(self._gate.entered())
