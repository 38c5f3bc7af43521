"""A Ray as a user would start it, with none of Seriatim's variables, and with its state in a Redis.

It is as quiet as the command's: on loopback, with no usage report and no request for metadata.
"""

import contextlib
import json
import secrets
import socket
import subprocess
import sys

import psutil

from seriatim.cluster.runtime.ports import free_port
from seriatim.kernels.cache_dir import cache_dir
from tests.support.kubernetes import running
from tests.support.on_ray import signal_all, users_environment, wait_until

_NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = {"resources": {"TPU": 0}, "object_store_memory": 200 << 20, **json.loads(sys.argv[1])}
options |= dict.fromkeys(["min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
Node(RayParams(node_ip_address="127.0.0.1", **options), head="gcs_server_port" in options)
print("started", flush=True)
signal.pause()
"""
_DEPLOY = """
import json, sys, ray
from ray import serve
from seriatim.cluster import build_app
ray.init(address=sys.argv[1])
serve.start(proxy_location="EveryNode", http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
serve.run(build_app(json.loads(sys.argv[3])))
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class OwnRay(contextlib.ExitStack):
    """A head with no CPUs, as the chart has it, and one worker node.

    Each has a proxy, on a port of its own.
    """

    def __init__(self, folder, env=None):
        super().__init__()
        self._folder = folder
        self.head_port, self.worker_port, self._gcs_port, self._redis_port = (free_port() for _ in range(4))
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        self._env = (env or users_environment()) | {
            "HOME": str(folder),
            "SERIATIM_CACHE_DIR": str(cache_dir()),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(self.worker_port),
            "RAY_gcs_rpc_server_reconnect_timeout_s": "600",  # As KubeRay sets it.
        }

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", self._redis_port, "--save", ""]
        self.enter_context(running(self._folder, "redis-server", *flags))
        wait_until(lambda: is_listening(self._redis_port), "Redis is up")
        self.start_head()
        self.worker = self._node(gcs_address=f"127.0.0.1:{self._gcs_port}", num_cpus=2)

    def start_head(self):
        redis = [f"127.0.0.1:{self._redis_port}"]
        options = {"external_addresses": redis, "include_dashboard": False}
        self.head = self._node(gcs_server_port=self._gcs_port, num_cpus=0, **options)

    def deploy(self, **settings):
        arguments = [f"127.0.0.1:{self._gcs_port}", str(self.head_port), json.dumps(settings)]
        subprocess.run([sys.executable, "-c", _DEPLOY, *arguments], env=self._env, check=True, timeout=300)

    def _node(self, **options):
        log = self._folder / f"node-{secrets.token_hex(4)}.log"
        command = [sys.executable, "-c", _NODE, json.dumps(options)]
        with log.open("w") as file:
            process = subprocess.Popen(
                command, env=self._env, stdout=file, stderr=file, start_new_session=True
            )
        self.callback(process.wait)
        self.callback(lambda: process.poll() is None and signal_all(psutil.Process(process.pid), "kill"))
        wait_until(lambda: "started" in log.read_text() or process.poll() is not None, "the node is up")
        assert process.poll() is None, log.read_text()
        return psutil.Process(process.pid)
