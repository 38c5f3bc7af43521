"""The ingress's end of the proxy's direct route."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Scope

from seriatim.cluster.runtime.background import Background
from seriatim.workers import channel

IS_DIRECT = "seriatim.is_direct"  # A key of the scope.


class _ProxyEnd(channel.End):
    def __init__(self, app: ASGIApp, background: Background) -> None:
        super().__init__()
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self._app = app
        self._background = background
        self._bodies: dict[int, asyncio.Queue[Message]] = {}

    def on_message(self, message: tuple[int, Message | None]) -> None:
        number, event = message
        if event is None:
            if number in self.tasks:
                self.tasks[number].cancel()
        elif event["type"] == "http":
            self._bodies[number] = asyncio.Queue()
            self.tasks[number] = self._background.start(self._answer(number, event))
            self.tasks[number].add_done_callback(lambda _: self._forget(number))
        elif number in self._bodies:
            self._bodies[number].put_nowait(event)

    def on_close(self) -> None:
        for task in self.tasks.values():
            task.cancel()

    def _forget(self, number: int) -> None:
        del self.tasks[number]
        del self._bodies[number]

    async def _answer(self, number: int, scope: Scope) -> None:
        async def send(message: Message) -> None:
            self.send((number, message))
            await self.wait_for_room()

        scope[IS_DIRECT] = True
        with suppress(Exception):  # The application has logged it.
            await self._app(scope, self._bodies[number].get, send)
            return
        self.send((number, None))


class DirectServer:
    """Runs an ASGI application for the proxies of this node. Make it outside any request."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._background = Background()
        self._ends: list[_ProxyEnd] = []

    async def start(self) -> str:
        """Returns its address."""
        address = channel.new_address()
        loop = asyncio.get_running_loop()
        self._server = await loop.create_unix_server(self._new_end, sock=channel.listen(address))
        return address

    def _new_end(self) -> _ProxyEnd:
        self._ends = [end for end in self._ends if not end.is_closed]
        self._ends.append(_ProxyEnd(self._app, self._background))
        return self._ends[-1]

    def stop_taking(self) -> None:
        """Later requests go to another ingress. Any that are on their way are still answered."""
        self._server.close()
        for end in self._ends:
            end.send((None, None))

    async def finish(self) -> None:
        """Wait until every reply has gone to its proxy."""
        for end in self._ends:
            while end.tasks:
                await asyncio.wait(end.tasks.values())
            await end.wait_until_sent()
