"""Bounding what a slow reader holds in Serve's proxy.

The proxy takes a replica's messages as fast as they come, and tells it nothing of the client. So only
the proxy can see a stream pile up.
"""

import asyncio
from collections import deque
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seriatim.cluster.log import logger

MAX_BACKLOG_BYTES = 4 << 20
MAX_LAG_S = 10.0


class _Backlog:
    """An event stream's messages that the client has yet to take."""

    def __init__(self, send: Send) -> None:
        self._send, self._now = send, asyncio.get_running_loop().time
        self._messages: deque[tuple[float, Message]] = deque()
        self._num_bytes = 0
        self.writing: asyncio.Task[None] | None = None

    @property
    def is_too_long(self) -> bool:
        """A burst alone is not enough: a good reader may be sent a large reply all at once."""
        return self._num_bytes > MAX_BACKLOG_BYTES and self._now() - self._messages[0][0] > MAX_LAG_S

    def add(self, message: Message) -> None:
        self._messages.append((self._now(), message))
        self._num_bytes += len(message.get("body", b""))
        if self.writing is None or self.writing.done():
            self.writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._messages:
            await self._send(self._messages[0][1])
            self._num_bytes -= len(self._messages.popleft()[1].get("body", b""))


class SlowReaders:
    """It breaks the connection of a reader that is too far behind, which frees the request."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        backlog: _Backlog | None = None
        hang_up = asyncio.Event()

        async def send_or_keep(message: Message) -> None:
            nonlocal backlog
            if backlog is None:
                await send(message)
                if (
                    dict(message.get("headers", ()))
                    .get(b"content-type", b"")
                    .startswith(b"text/event-stream")
                ):
                    backlog = _Backlog(send)
            elif not hang_up.is_set():
                backlog.add(message)
                if backlog.is_too_long:
                    hang_up.set()

        async def receive_or_hang_up() -> Message:
            """To Serve, it is a client that has gone."""
            message, hung_up = asyncio.ensure_future(receive()), asyncio.ensure_future(hang_up.wait())
            try:
                await asyncio.wait([message, hung_up], return_when=asyncio.FIRST_COMPLETED)
                return message.result() if message.done() else {"type": "http.disconnect"}
            finally:
                message.cancel()
                hung_up.cancel()

        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            await self._app(scope, receive_or_hang_up, send_or_keep)
            while backlog and backlog.writing and not (backlog.writing.done() or hang_up.is_set()):
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(backlog.writing), MAX_LAG_S)
                if backlog.is_too_long:
                    hang_up.set()
        finally:
            if backlog and backlog.writing:
                backlog.writing.cancel()
        if hang_up.is_set():
            logger.warning("Cut off a stream's reader, who was over %d MiB behind", MAX_BACKLOG_BYTES >> 20)
