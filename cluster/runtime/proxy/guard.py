"""The middleware that Seriatim puts in Serve's proxy, and how it gets into one that is running already."""

from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from seriatim.cluster.runtime.proxy.direct import link_to_ingress
from seriatim.cluster.runtime.proxy.headers import TextHeaders
from seriatim.cluster.runtime.proxy.pacing import Pacer
from seriatim.cluster.runtime.proxy.slow_readers import SlowReaders
from seriatim.cluster.runtime.proxy.upgrades import decline_upgrades


class Guard:
    """Paces the requests of Seriatim's applications, and bounds what their readers hold.

    Other applications' requests pass untouched, unless the operator asked for it `everywhere`.
    """

    def __init__(self, app: ASGIApp, everywhere: bool = False) -> None:
        self.seriatim_apps: set[str] = set()
        self.match_route: Callable[[str], Any] = lambda path: None
        self._app = TextHeaders(app)
        self._slow_readers = SlowReaders()
        self._plain = app
        self._everywhere = everywhere
        self._pacers: dict[str, Pacer] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._plain(scope, receive, send)
        elif app := self._pacer_for(scope) or (self._app if self._everywhere else None):
            await self._slow_readers.watch(app, scope, receive, send)
        else:
            await self._plain(scope, receive, send)

    def _pacer_for(self, scope: Scope) -> Pacer | None:
        if not (route := self.match_route(scope["path"].removeprefix(scope.get("root_path", "")))):
            return None
        prefix, handle, _ = route
        if handle.deployment_id.app_name not in self.seriatim_apps:
            return None
        if prefix not in self._pacers:
            self._pacers[prefix] = Pacer(self._app, prefix.rstrip("/"))
        return self._pacers[prefix]


def install(proxy: Any, app_name: str, ingress_address: str) -> None:
    """Run it in a ProxyActor. It raises if Serve's private names are not what they were."""
    if "HAProxy" in type(proxy).__name__:  # That reads from a replica only as fast as its client does.
        return
    _, server = proxy._start_http_server_task.result()
    outermost = guard = server.config.loaded_app  # Open connections hold it, so we go just inside it.
    while guard is not None and not hasattr(guard, "seriatim_apps"):
        guard = getattr(guard, "app", None) or getattr(guard, "_app", None)
    if guard is None:
        guard = outermost.app = Guard(outermost.app)
    guard.match_route = proxy.proxy_router.match_route
    guard.seriatim_apps.add(app_name)
    decline_upgrades(server.config)
    link_to_ingress(proxy.http_proxy, proxy._start_http_server_task.get_loop(), app_name, ingress_address)
