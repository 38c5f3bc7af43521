"""The chart's layout on two Ray nodes: a head with no room for a worker, and a node that comes later."""

import os
import subprocess
import sys

import pytest
import yaml

from seriatim.cluster import local_ray
from seriatim.cluster.runtime.ports import free_port
from tests.support.client import Client, text_of, user
from tests.support.kubernetes import pod_templates, render, serve_config
from tests.support.on_ray import BIN, ROOT, descendants, second_node, users_environment, wait_until


def deploy(folder):
    """It needs a process of its own, which no other Ray has been in."""
    config = yaml.safe_load((folder / "config.yaml").read_text())
    dashboard = free_port()
    port = free_port()
    (folder / "config.yaml").write_text(
        yaml.safe_dump(config | {"http_options": {"host": "127.0.0.1", "port": port}})
    )
    client = Client(f"http://127.0.0.1:{port}")
    stranger = Client(f"http://127.0.0.1:{port}")
    client.headers = {"Authorization": f"Bearer {os.environ['SERIATIM_API_KEY']}"}
    with local_ray(num_cpus=0, dashboard_port=dashboard) as address:
        subprocess.run(
            [BIN / "serve", "deploy", "config.yaml", "-a", f"http://127.0.0.1:{dashboard}"],
            cwd=folder,
            check=True,
        )
        wait_until(lambda: descendants("ray::ServeReplica:default:Ingress"), "the application is built")
        with second_node(address, folder) as node:
            wait_until(lambda: client.get("/health").status_code == 200, "it is healthy", 300)
            assert "Paris" in text_of(
                client.ask({"messages": user("What is the capital of France?"), "temperature": 0})
            )
            assert stranger.get("/metrics").status_code == 401
            titles = ("ServeReplica:default:Engine", "Worker", "ServeReplica:default:Ingress", "Proxy")
            assert [len(descendants(f"ray::{title}", node.pid)) for title in titles] == [1, 1, 0, 0]


@pytest.mark.long
def test_the_cpu_demo_waits_for_its_worker_pod_and_keeps_the_engine_off_the_head(smollm2, tmp_path):
    service = render("cpu-demo")["RayService"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(serve_config(service)))
    variables = pod_templates(service)[0]["spec"]["containers"][0]["env"]
    env = {each["name"]: each["value"] for each in variables if each["name"].startswith("RAY_")}
    env |= {"SERIATIM_API_KEY": "sesame", "SERIATIM_LOG_FILE": str(tmp_path / "log")}
    code = f"from tests.helm.test_layout import *; import pathlib; deploy(pathlib.Path({str(tmp_path)!r}))"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=users_environment(**env), check=True)
    log = (tmp_path / "log").read_text()
    assert "Loaded in" in log and "ended: finish=stop" in log
