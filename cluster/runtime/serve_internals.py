"""What we need of Serve and it has no public way to do.

Each fails if the private name that it uses has moved.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import ray
from ray.serve._private import http_util, replica
from ray.serve.context import _get_global_client

from seriatim.workers.errors import StartupError


def moved(consequence: str) -> StartupError:
    return StartupError(
        f"Ray {version('ray')} differs from the releases that Seriatim knows, so {consequence}. "
        "Install the Ray that Seriatim requires"
    )


def _private(owner: Any, name: str, consequence: str) -> Any:
    if not hasattr(owner, name):
        raise moved(consequence)
    return getattr(owner, name)


def serve_controller() -> Any:
    return _private(_get_global_client(), "_controller", "its proxies cannot be found")


def keep_replica_on_loopback() -> None:
    """Serve is about to open a gRPC port on every interface. On a loopback Ray, the address is swapped.

    Call it from the replica's constructor.
    """
    host = ray.util.get_node_ip_address()
    if host.startswith("127."):
        add_port = _private(replica, "add_port_to_grpc_server", "a replica cannot be kept on loopback")
        vars(replica)["add_port_to_grpc_server"] = lambda server, address: add_port(
            server, address.replace("[::]", host)
        )


def without_access_log() -> None:
    """For a replica that each ingress calls every second."""
    logging.getLogger("ray.serve").addFilter(lambda line: not getattr(line, "serve_access_log", False))


def when_draining(callback: Callable[[], object]) -> None:
    """Serve tells a replica that it is stopping only once its requests have ended, or never."""
    consequence = "a stopping replica cannot end its requests with an error"
    kind = _private(replica, "Replica", consequence)
    drain = _private(kind, "perform_graceful_shutdown", consequence)
    loop = asyncio.get_running_loop()

    async def announced(self: Any) -> None:
        loop.call_soon_threadsafe(callback)
        await drain(self)

    kind.perform_graceful_shutdown = announced


def reuse_proxy_address() -> None:
    """Let a proxy that is about to start bind a port whose last connections are in TIME-WAIT.

    Serve knows only SO_REUSEPORT, which we turn off because it lets two servers share a port.
    """

    def reusable(*arguments: Any) -> socket.socket:
        listener = socket.socket(*arguments)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return listener

    module = _private(http_util, "socket", "its proxy cannot take a port that was just in use")
    vars(http_util)["socket"] = SimpleNamespace(**vars(module) | {"socket": reusable})
