"""What a replica needs and Serve has no public way to do. Call each from the replica's constructor."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import ray
from ray.serve._private import replica


def keep_replica_on_loopback() -> None:
    """Serve is about to open a gRPC port on every interface. On a loopback Ray, the address is swapped."""
    host, add_port = ray.util.get_node_ip_address(), getattr(replica, "add_port_to_grpc_server", None)
    if add_port is not None and host.startswith("127."):
        vars(replica)["add_port_to_grpc_server"] = lambda server, address: add_port(
            server, address.replace("[::]", host)
        )


def without_access_log() -> None:
    """For a replica that each ingress calls every second."""
    logging.getLogger("ray.serve").addFilter(lambda line: not getattr(line, "serve_access_log", False))


def when_draining(callback: Callable[[], object]) -> None:
    """Serve tells a replica that it is stopping only once its requests have ended, or never."""
    kind: Any = getattr(replica, "Replica", None)
    loop, drain = asyncio.get_running_loop(), getattr(kind, "perform_graceful_shutdown", None)
    if drain is None:
        return

    async def announced(self: Any) -> None:
        loop.call_soon_threadsafe(callback)
        await drain(self)

    kind.perform_graceful_shutdown = announced
