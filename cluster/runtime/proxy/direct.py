"""The proxy's direct route: it passes an HTTP request to an ingress on its own node over a channel.

Serve takes milliseconds to carry each request, and each message of a reply, whatever its size. Routing,
request ids, logs, metrics and draining in the proxy stay Serve's, and so does any request that has no ingress
nearby.

A message on the channel is a request's number and an ASGI scope or message. None in their place ends the
request early. With no number, it says that the ingress takes no more.
"""

import asyncio
import itertools
import socket
from collections.abc import AsyncIterator
from typing import Any

from ray.serve._private.http_util import convert_object_to_asgi_messages, parse_request_timeout_header
from ray.serve._private.proxy_request_response import ResponseStatus
from starlette.types import Message, Receive, Scope

from seriatim.workers.channel import End, connect

_LOST = {
    "message": "the ingress was lost",
    "type": "server_error",
    "param": None,
    "code": "engine_unavailable",
}
_CLIENT_LEFT = "499"


class Link(End):
    """The proxy's end of its channel to one ingress."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.takes_more = True
        self.replies: dict[int, asyncio.Queue[Message | None]] = {}
        self._numbers = itertools.count()

    def on_message(self, message: tuple[int | None, Message | None]) -> None:
        number, event = message
        if number is None:
            self.takes_more = False
        elif number in self.replies:
            self.replies[number].put_nowait(event)

    def on_close(self) -> None:
        self.takes_more = False
        for reply in self.replies.values():
            reply.put_nowait(None)

    def forward(self, scope: Scope, receive: Receive) -> AsyncIterator[Any]:
        """The reply's messages, and then its status for Serve's log."""
        number = next(self._numbers)
        self.replies[number] = asyncio.Queue()
        self.send((number, scope))
        return self._reply(number, receive)

    async def _reply(self, number: int, receive: Receive) -> AsyncIterator[Any]:
        uploading = asyncio.create_task(self._upload(number, receive))
        status = None
        is_whole = False
        try:
            while not is_whole and (message := await self.replies[number].get()):
                status = status or str(message["status"])
                is_whole = message["type"] == "http.response.body" and not message.get("more_body")
                yield message
            if status is None and not uploading.done():
                status = "503"
                for message in convert_object_to_asgi_messages({"error": _LOST}, 503):
                    yield message
        finally:
            uploading.cancel()
            del self.replies[number]
            if not is_whole:
                self.send((number, None))
        status = status or _CLIENT_LEFT
        yield ResponseStatus(code=status, is_error=status >= "400")

    async def _upload(self, number: int, receive: Receive) -> None:
        """It ends only if the client leaves."""
        while (message := await receive())["type"] != "http.disconnect":
            self.send((number, message))
            await self.wait_for_room()
        self.replies[number].put_nowait(None)


class DirectRoute:
    """Takes the place of `send_request_to_replica` in Serve's HTTP proxy."""

    def __init__(self, http_proxy: Any) -> None:
        self._http_proxy = http_proxy
        self._through_serve = http_proxy.send_request_to_replica
        self._links: dict[str, list[Link]] = {}  # By application.

    def add_link(self, app_name: str, link: Link) -> None:
        self._links[app_name] = [each for each in self._links.get(app_name, ()) if each.takes_more] + [link]

    def __call__(self, *, handle: Any, proxy_request: Any, **others: Any) -> Any:
        links = [each for each in self._links.get(handle.deployment_id.app_name, ()) if each.takes_more]
        timeout_s = parse_request_timeout_header(
            dict(proxy_request.headers), self._http_proxy.request_timeout_s
        )
        if not links or timeout_s or proxy_request.request_type != "http":
            return self._through_serve(handle=handle, proxy_request=proxy_request, **others)
        least_busy = min(links, key=lambda link: len(link.replies))
        return least_busy.forward(proxy_request.scope, proxy_request.receive)


def link_to_ingress(http_proxy: Any, loop: asyncio.AbstractEventLoop, app_name: str, address: str) -> None:
    """It does nothing if the ingress is on another node.

    `loop` is the proxy's, and may be another thread's.
    """
    if not hasattr(http_proxy.send_request_to_replica, "add_link"):
        http_proxy.send_request_to_replica = DirectRoute(http_proxy)
    if connection := connect(address):
        loop.call_soon_threadsafe(
            lambda: http_proxy.send_request_to_replica.add_link(app_name, Link(connection))
        )
