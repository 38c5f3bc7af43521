"""If a private name of Ray's has moved, the start fails and no guard is lost in silence."""

from types import SimpleNamespace

import psutil
import pytest
import ray
from ray._private import ray_constants
from ray.serve._private import http_util, replica

from seriatim.cluster import local_ray
from seriatim.cluster.runtime import private_ray, serve_internals
from seriatim.workers.errors import StartupError


@pytest.mark.parametrize(
    ("owner", "name", "guard"),
    [
        (replica, "add_port_to_grpc_server", serve_internals.keep_replica_on_loopback),
        (replica.Replica, "perform_graceful_shutdown", lambda: serve_internals.when_draining(print)),
        (http_util, "socket", serve_internals.reuse_proxy_address),
        (ray_constants, "ENABLE_RAY_CLUSTER", lambda: local_ray().__enter__()),
    ],
    ids=["a replica's port", "draining", "the proxy's port", "Ray's ports"],
)
def test_a_name_that_has_moved(monkeypatch, owner, name, guard):
    monkeypatch.setattr(ray, "init", pytest.fail)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.delattr(owner, name)
    with pytest.raises(StartupError, match=f"Ray {ray.__version__} differs"):
        guard()


def test_a_ray_that_would_not_heed_the_file_in_its_home_is_never_started(monkeypatch):
    monkeypatch.setattr(ray, "init", pytest.fail)
    monkeypatch.setattr(private_ray, "_CONFIG_FILE", "another_name.yaml")
    with pytest.raises(StartupError, match="cloud metadata"), local_ray():
        pass


@pytest.mark.parametrize(
    ("address", "is_safe"), [("::ffff:127.0.0.1", True), ("::", False), ("10.0.0.1", False)]
)
def test_a_listener_past_loopback_stops_the_start(monkeypatch, address, is_safe):
    listener = SimpleNamespace(status=psutil.CONN_LISTEN, laddr=SimpleNamespace(ip=address, port=9))
    monkeypatch.setattr(psutil.Process, "net_connections", lambda self, kind: [listener])
    private_ray.check_loopback({psutil.Process()}, except_port=9)
    if not is_safe:
        with pytest.raises(StartupError, match=f"listens on {address} port 9"):
            private_ray.check_loopback({psutil.Process()})
    else:
        private_ray.check_loopback({psutil.Process()})
