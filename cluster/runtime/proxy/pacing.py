"""Lets a burst of requests into Serve only as fast as Serve takes them.

Serve's proxy and replica each spend milliseconds on a request, first come, first served. After a thousand at
once, a health check would wait for all of them. Here they wait where they cost nothing.
"""

import asyncio
from collections import deque
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

WINDOW = 16
_URGENT = ("/health", "/ping", "/metrics", "/load")
_PROBE_TIMEOUT_S = 5


class Pacer:
    """A queue in front of one application.

    At most WINDOW requests of one application are on their way in. API keys take turns among the rest.

    A request has arrived once its reply begins, or once a health check that was sent after it is answered.
    """

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix
        self._on_the_way: set[asyncio.Future[None]] = set()
        self._waiting: dict[bytes, deque[asyncio.Future[None]]] = {}
        self._probing: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].rstrip("/").endswith(_URGENT):
            await self._app(scope, receive, send)
            return
        turn = asyncio.get_running_loop().create_future()
        headers = dict(scope["headers"])
        key = headers.get(b"authorization", b"") + headers.get(b"x-api-key", b"")
        self._waiting.setdefault(key, deque()).append(turn)
        self._let_in()
        if self._waiting and (self._probing is None or self._probing.done()):
            self._probing = asyncio.create_task(self._probe_while_any_wait(dict(scope)))

        async def send_and_note(message: Message) -> None:
            self._note_arrival(turn)
            await send(message)

        try:
            await turn
            await self._app(scope, receive, send_and_note)
        finally:
            self._note_arrival(turn)

    def _note_arrival(self, turn: asyncio.Future[None]) -> None:
        if turn in self._on_the_way:
            self._on_the_way.remove(turn)
            self._let_in()

    def _let_in(self) -> None:
        while self._waiting and len(self._on_the_way) < WINDOW:
            key = next(iter(self._waiting))
            queue = self._waiting.pop(key)
            if not (turn := queue.popleft()).cancelled():
                turn.set_result(None)
                self._on_the_way.add(turn)
            if queue:
                self._waiting[key] = queue

    async def _probe_while_any_wait(self, like: Scope) -> None:
        while self._waiting:
            earlier = set(self._on_the_way)
            with suppress(Exception):  # Whatever becomes of it, those that wait must get their turn.
                await asyncio.wait_for(self._probe(like), _PROBE_TIMEOUT_S)
            self._on_the_way -= earlier
            self._let_in()

    async def _probe(self, like: Scope) -> None:
        path = f"{like.get('root_path', '')}{self._prefix}/health"
        scope = {**like, "method": "GET", "path": path, "raw_path": path.encode()}
        scope |= {"query_string": b"", "headers": []}
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request"})

        async def discard(message: Message) -> None:
            pass

        await self._app(scope, messages.get, discard)
