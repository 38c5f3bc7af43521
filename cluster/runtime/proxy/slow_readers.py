"""Bounding what a slow reader holds in Serve's proxy.

The proxy takes a replica's messages as fast as they come, and tells it nothing of the client. So only
the proxy can see a stream pile up.
"""

import asyncio
from collections import deque
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seriatim.cluster.runtime.log import logger

MAX_BACKLOG_BYTES = 4 << 20
MAX_LAG_S = 10.0
MAX_TOTAL_BYTES = 1 << 30  # Over all readers. Past it, a whole reply's is judged as a stream's is.


class _Backlog:
    """A reply's messages that the client has yet to take."""

    def __init__(self, send: Send, is_stream: bool) -> None:
        self._send = send
        self._is_stream = is_stream
        self._now = asyncio.get_running_loop().time
        self._messages: deque[tuple[float, Message]] = deque()
        self._last_read = self._now()
        self.num_bytes = 0
        self.writing: asyncio.Task[None] | None = None

    def is_too_long(self, everyone: "set[_Backlog]") -> bool:
        """A burst alone is not enough. A whole reply is one, so its reader need only keep reading."""
        if self.num_bytes <= MAX_BACKLOG_BYTES or self._now() - self._messages[0][0] <= MAX_LAG_S:
            return False
        has_stalled = self._now() - self._last_read > MAX_LAG_S
        return self._is_stream or has_stalled or sum(each.num_bytes for each in everyone) > MAX_TOTAL_BYTES

    def add(self, message: Message) -> None:
        self._messages.append((self._now(), message))
        self.num_bytes += len(message.get("body", b""))
        if self.writing is None or self.writing.done():
            self.writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._messages:
            await self._send(self._messages[0][1])
            self.num_bytes -= len(self._messages.popleft()[1].get("body", b""))
            self._last_read = self._now()


def _backlog_for(start: Message, send: Send) -> _Backlog | None:
    """None for a reply that is too small to matter."""
    headers = dict(start.get("headers", ()))
    is_stream = headers.get(b"content-type", b"").startswith(b"text/event-stream")
    is_large = int(headers.get(b"content-length", 0)) > MAX_BACKLOG_BYTES
    return _Backlog(send, is_stream) if is_stream or is_large else None


class SlowReaders:
    """Breaks the connection of a reader that is too far behind, which frees the request."""

    def __init__(self) -> None:
        self._backlogs: set[_Backlog] = set()

    async def watch(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        backlog: _Backlog | None = None
        hang_up = asyncio.Event()

        async def send_or_keep(message: Message) -> None:
            nonlocal backlog
            if backlog is None:
                await send(message)
                if backlog := _backlog_for(message, send):
                    self._backlogs.add(backlog)
            elif not hang_up.is_set():
                backlog.add(message)
                if backlog.is_too_long(self._backlogs):
                    hang_up.set()

        async def receive_or_hang_up() -> Message:
            """To Serve, it is a client that has gone."""
            message = asyncio.ensure_future(receive())
            hung_up = asyncio.ensure_future(hang_up.wait())
            try:
                await asyncio.wait([message, hung_up], return_when=asyncio.FIRST_COMPLETED)
                return message.result() if message.done() else {"type": "http.disconnect"}
            finally:
                message.cancel()
                hung_up.cancel()

        try:
            await app(scope, receive_or_hang_up, send_or_keep)
            while backlog and backlog.writing and not (backlog.writing.done() or hang_up.is_set()):
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(backlog.writing), MAX_LAG_S)
                if backlog.is_too_long(self._backlogs):
                    hang_up.set()
        finally:
            if backlog:
                self._backlogs.remove(backlog)
                if backlog.writing:
                    backlog.writing.cancel()
        if hang_up.is_set():
            logger.warning("Cut off a reader who was over %d MiB behind", MAX_BACKLOG_BYTES >> 20)
