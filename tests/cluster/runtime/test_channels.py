"""Calls and HTTP requests over channels, with both ends in this process."""

import asyncio
import os
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError, RayTaskError

from seriatim.cluster.runtime.local_calls import _CALLERS, NearbyActor, serve_calls
from seriatim.cluster.runtime.proxy.direct import link_to_ingress
from seriatim.cluster.runtime.proxy.direct_server import IS_DIRECT, DirectServer
from seriatim.workers import channel


class Actor:
    async def echo(self, value, seconds=0):
        await asyncio.sleep(seconds)
        return value

    async def fail(self):
        raise KeyError("no such thing")


def test_calls_go_through_ray_until_the_actor_listens_and_fail_as_rays_do():
    async def run():
        nearby = NearbyActor(
            SimpleNamespace(echo=SimpleNamespace(remote=lambda value: asyncio.sleep(0, "Ray"))),
            channel.new_address(),
        )
        assert await nearby.echo.remote(1) == "Ray"
        await serve_calls(Actor(), nearby.address)
        values = [os.urandom(3 << 20), *range(50)]
        assert await asyncio.gather(*map(nearby.echo.remote, values)) == values
        with pytest.raises(RayTaskError, match="no such thing"):
            await nearby.fail.remote()
        slow = nearby.echo.remote(1, 60)
        _CALLERS[nearby.address]._transport.abort()
        with pytest.raises(RayActorError):
            await slow

    asyncio.run(run())


def test_another_users_socket_is_neither_read_nor_written(monkeypatch):
    address = channel.new_address()
    with channel.listen(address):
        channel.connect(address).close()
        other = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other)
        assert channel.connect(address) is None


class Proxy:
    request_timeout_s = None

    def __init__(self):
        self.uploads = asyncio.Queue()

    def send_request_to_replica(self, **arguments):
        return "through Serve"

    def ask(self, path, app="ours"):
        scope = {"type": "http", "path": path}
        request = SimpleNamespace(scope=scope, receive=self.uploads.get, headers=[], request_type="http")
        handle = SimpleNamespace(deployment_id=SimpleNamespace(app_name=app))
        return self.send_request_to_replica(handle=handle, proxy_request=request)


def test_the_direct_route_carries_requests_cancels_them_and_gives_way_when_the_ingress_stops():
    ended = []

    async def app(scope, receive, send):
        try:
            assert scope[IS_DIRECT]
            body = (await receive())["body"]
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": body, "more_body": scope["path"] == "/endless"})
            await asyncio.sleep(60 * (scope["path"] == "/endless"))
        finally:
            ended.append(scope["path"])

    async def run():
        server = DirectServer(app)
        proxy = Proxy()
        link_to_ingress(proxy, asyncio.get_running_loop(), "ours", await server.start())
        await asyncio.sleep(0)
        assert proxy.ask("/", app="another") == "through Serve"

        proxy.uploads.put_nowait({"type": "http.request", "body": b"hello"})
        _, body, status = [each async for each in proxy.ask("/whole")]
        assert (body["body"], status.code) == (b"hello", "200")

        proxy.uploads.put_nowait({"type": "http.request"})  # The application raises.
        start, _, status = [each async for each in proxy.ask("/fails")]
        assert (start["status"], status.is_error) == (503, True)

        proxy.uploads.put_nowait({"type": "http.request", "body": b"first"})
        stream = proxy.ask("/endless")
        await anext(stream)
        server.stop_taking()
        assert (await anext(stream))["body"] == b"first"
        finishing = asyncio.create_task(server.finish())
        while proxy.send_request_to_replica._links["ours"][0].takes_more:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert proxy.ask("/later") == "through Serve" and not finishing.done()
        proxy.uploads.put_nowait({"type": "http.disconnect"})
        assert len([each async for each in stream]) == 1
        await finishing

    asyncio.run(run())
    assert ended == ["/whole", "/fails", "/endless"]
