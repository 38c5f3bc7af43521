"""Real deployments: applications on the shared Ray, and `seriatim serve` as a process."""

import asyncio
import contextlib
import ipaddress
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import ray
from ray import serve

from seriatim.cluster import build_app
from tests.support.client import COMPLETIONS, Client, collected, strict_json

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
PORTABLE = {"cpu_instructions": "portable"}  # As the engines in the tests' own process are.
# `ray start` will not add a node while Ray is kept on loopback, so this does as Ray's own test clusters do.
_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = {"num_cpus": 1, "resources": {"TPU": 0}, "object_store_memory": 200 << 20}
options |= dict.fromkeys(["min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **options), head=False)
signal.pause()
"""


def users_environment(**extra):
    """With no GPU, and without what these tests, or whatever runs them, have set."""
    ours = ("RAY_", "GLOO_", "SERVE_", "TRITON_INTERPRET")
    return (
        {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {"CUDA_VISIBLE_DEVICES": ""} | extra
    )


def listeners(processes):
    sockets = [socket for process in processes for socket in process.net_connections()]
    addresses = [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == psutil.CONN_LISTEN]
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


def wait_until(condition, what, seconds=90):
    """The limit only keeps a broken test from hanging. It measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def descendants(title, root=None):
    """Processes that this test run started, by the title that `ps` shows."""
    found = []
    for process in psutil.Process(root).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(title):
                found.append(process)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


def num_ready(client):
    response = client.get("/health")
    return response.json()["ready_engines"] if response.status_code == 200 else 0


def last_event_after(client, harm):
    """How a long stream ends, when `harm` is done in the middle of it."""
    body = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True, "n": 100, "stream": True}
    options = {"headers": client.headers, "timeout": 120, "trust_env": False}
    with httpx.stream("POST", client.url + COMPLETIONS, json=body, **options) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data: "))
        assert "choices" in next(lines)
        harm()
        *_, last, done = lines
    assert done == "data: [DONE]"
    return strict_json(last.removeprefix("data: "))


def in_mid_stream(app, body, act):
    """The reply, when `act` is done after its first chunk."""

    async def read():
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with app.session() as session, session.stream("POST", COMPLETIONS, json=streamed) as response:
            parts = response.aiter_bytes()
            first = await anext(parts)
            await asyncio.to_thread(act)
            response._content = first + b"".join([part async for part in parts])
            return collected(response)

    return asyncio.run(read())


@contextlib.contextmanager
def second_node(address, folder):
    """Another raylet on this machine, as quiet as the first. Use it inside `local_ray`."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    env = os.environ | {"HOME": str(folder), "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
    assert env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == env["RAY_USAGE_STATS_ENABLED"] == "0"
    command = [sys.executable, "-c", _NODE, address]
    with (folder / "node.log").open("w") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)

    def count():
        return sum(node["Alive"] for node in ray.nodes())

    try:
        wait_until(lambda: count() == 2 or process.poll(), "the node has joined")
        assert process.poll() is None, (folder / "node.log").read_text()
        yield psutil.Process(process.pid)
    finally:
        if process.poll() is None:
            signal_all(psutil.Process(process.pid), "kill")
        process.wait()
        wait_until(lambda: count() == 1, "Ray knows that the node is gone")


def signal_all(root, how):
    for process in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(process, how)()


class App(Client):
    def __init__(self, cluster, name, model, **settings):
        super().__init__(f"{cluster.url}/{name}")
        self.name = name
        self.headers = {"Authorization": f"Bearer {settings['api_key']}"} if "api_key" in settings else None
        self.deploy(model, **settings)
        self._engine = serve.get_deployment_handle("Engine", name)
        self.wait_until_healthy()

    def deploy(self, model, **settings):
        app = build_app(
            {"model": str(model), "served_model_name": "tiny", "device": "cpu", **PORTABLE, **settings}
        )
        self.handle = serve.run(
            app, name=self.name, route_prefix=f"/{self.name}", logging_config={"log_level": "WARNING"}
        )

    def wait_until_healthy(self):
        wait_until(lambda: self.get("/health").status_code == 200, "the application is healthy")

    def status(self):
        return self._engine.status.remote().result()

    def statuses(self):
        """Of the engines that answer."""
        answers = self._engine.broadcast("status").results(timeout_s=5, return_exceptions=True)
        return {each.name: each for each in answers if not isinstance(each, BaseException)}

    def num_preemptions(self):
        return self.status().num_preemptions

    drafts = status

    def __enter__(self):
        return self

    def __exit__(self, *error):
        serve.delete(self.name)


class Server(Client):
    """It is started at once, and waited for by `ready`."""

    def __init__(self, folder, *arguments, command=BIN / "seriatim", env=None):
        self._log = folder / f"server-{id(self)}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [command, "serve", *map(str, arguments), "--cpu-instructions", PORTABLE["cpu_instructions"]],
                cwd=folder,
                env=env,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def ready(self, seconds=300):
        wait_until(
            lambda: "  curl " in self.output or self.process.poll() is not None, "it is ready", seconds
        )
        assert self.process.poll() is None, self.output
        super().__init__(re.search(r"ready at (\S+)\. ", self.output)[1])
        return self

    def family(self):
        return [psutil.Process(self.process.pid), *descendants("", self.process.pid)]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        self.process.wait(60)
