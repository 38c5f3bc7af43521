"""Makes headers safe for Serve, which decodes some as UTF-8 although HTTP allows them any byte."""

import string
from urllib.parse import quote_from_bytes

from starlette.types import ASGIApp, Receive, Scope, Send


class TextHeaders:
    """ASGI middleware that makes header values ASCII. It percent-encodes each byte that is not ASCII."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["headers"] = [
            (name, value if value.isascii() else quote_from_bytes(value, string.printable).encode())
            for name, value in scope.get("headers", ())
        ]
        await self._app(scope, receive, send)
