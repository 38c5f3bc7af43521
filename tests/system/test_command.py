"""The ways in, each as a user would take it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import openai
import psutil
import pytest
import yaml
from ray import serve

from seriatim.cluster.runtime.ports import free_port
from tests.support.checkpoints import edit_json
from tests.support.client import Client, text_of, user
from tests.support.kubernetes import render, serve_config
from tests.support.load import Load, undisturbed
from tests.support.on_ray import (
    BIN,
    ROOT,
    Server,
    is_gone,
    last_event_after,
    listeners,
    users_environment,
    wait_until,
)
from tests.support.tripwire import Tripwire, stop
from tests.system.matrix import essence

QUESTION = user("What is the capital of France?")


@pytest.mark.long
def test_two_servers_side_by_side_answer_alike_stay_on_loopback_and_leave_nothing(smollm2, tmp_path):
    for name in ("one", "four"):
        (tmp_path / name).mkdir()
    env = (tripwire := Tripwire(tmp_path)).env
    with (
        Server(tmp_path / "one", smollm2, "--port", 0, "--enforce-eager", env=env).ready() as one,
        Server(tmp_path / "four", smollm2, "--port", free_port(), "-tp", 4, env=env) as four,
    ):
        client = openai.OpenAI(base_url=f"{one.url}/v1", api_key="unused")
        chunks = client.chat.completions.create(model=smollm2, messages=QUESTION, temperature=0, stream=True)
        assert (
            "".join(chunk.choices[0].delta.content for chunk in chunks) == "The capital of France is Paris."
        )
        with client.chat.completions.stream(model=smollm2, messages=QUESTION, temperature=0) as helper:
            assert "Paris" in helper.get_final_completion().choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="top_p"):
            client.chat.completions.create(model=smollm2, messages=QUESTION, top_p=-1, stream=True)
        assert "--enforce-eager has no effect" in one.output

        four.ready()
        body = {
            "messages": QUESTION,
            "seed": 3,
            "n": 2,
            "max_tokens": 12,
            "logprobs": True,
            "top_logprobs": 2,
        }
        body["template_date"] = "2030-01-02"
        assert essence(four.ask(body, stream=True)) == essence(one.ask(body))
        assert {address.is_loopback for address in listeners(four.family())} == {True}

        stop(four, four.process.terminate)
        assert "Paris" in text_of(one.ask({"messages": QUESTION, "temperature": 0}))
        stop(one, lambda: os.killpg(one.process.pid, signal.SIGINT))
    tripwire.check()


@pytest.mark.long
def test_stopping_while_it_loads_leaves_nothing(tiny, tmp_path):
    with Server(tmp_path, tiny, "--port", 0, env=users_environment()) as server:
        wait_until(lambda: "Loading weights" in server.output, "it is loading")
        stop(server, server.process.terminate)


@pytest.mark.long
def test_sigterm_lets_open_streams_finish_and_the_key_is_in_no_log(tiny, tmp_path):
    key = f"key-{os.urandom(8).hex()}"
    expected = undisturbed(tiny)
    with Server(
        tmp_path,
        tiny,
        "--port",
        0,
        "--max-model-len",
        640,
        "--served-model-name",
        "tiny",
        env=users_environment(VLLM_API_KEY=key),
    ) as server:
        assert server.ready().get("/v1/models").status_code == 401
        server.headers = {"Authorization": f"Bearer {key}"}
        (raylet,) = (process for process in server.family() if process.name() == "raylet")
        (logs,) = (Path(each.partition("=")[2]) for each in raylet.cmdline() if each.startswith("--log_dir="))
        with Load(server, expected) as load:
            load.finish()
            server.process.terminate()
        assert set(load.outcomes) == {"whole"}
        assert server.process.wait(60) == 0
    assert "$VLLM_API_KEY" in server.output and key not in server.output
    assert [path for path in logs.rglob("*") if path.is_file() and key.encode() in path.read_bytes()] == []


@pytest.mark.long
def test_a_second_signal_ends_open_streams_at_once(tiny, tmp_path):
    def signal_twice():
        server.process.terminate()
        wait_until(lambda: server.get("/health").status_code == 503, "it is draining")
        time.sleep(1)
        server.process.terminate()

    with Server(tmp_path, tiny, "--port", 0, "--shutdown-timeout", 3600, env=users_environment()) as server:
        assert "shutting down" in last_event_after(server.ready(), signal_twice)["error"]["message"]
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("starts_again", [False, pytest.param(True, marks=pytest.mark.long)])
def test_sigterm_to_every_process_drains_and_the_port_is_free_at_once_and_sigkill_leaves_nothing(
    tiny, tmp_path, starts_again
):
    """The first is what systemd does by default."""

    def terminate_all():
        load.finish()
        with socket.create_connection(("127.0.0.1", flags[1])) as connection:  # The server closes it first.
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n")
            assert b"200 OK" in connection.makefile("rb").read()
        for process in first.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()

    flags = ["--port", free_port(), "--max-model-len", 640, "--served-model-name", "tiny"]
    with (
        Server(tmp_path, tiny, *flags, env=users_environment()).ready() as first,
        Load(first, undisturbed(tiny)) as load,
    ):
        stop(first, terminate_all)
    assert "whole" in load.outcomes
    assert all(each == "whole" or "shutting down" in each for each in load.outcomes), load.outcomes
    if not starts_again:
        return

    with Server(tmp_path, tiny, *flags, env=users_environment()).ready() as second:
        family = second.family()
        second.process.kill()
        wait_until(lambda: all(map(is_gone, family)), "every process is gone", 14)


@pytest.mark.parametrize(
    ("change", "env", "message"),
    [
        ({"hidden_act": "gelu"}, {}, "hidden_act='gelu' is not supported"),
        # Ray is told of a GPU that is not there, and the worker must not fall back to the CPU.
        pytest.param(
            {},
            {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "99"},
            "--device cpu serves",
            marks=pytest.mark.long,
        ),
    ],
    ids=["before Ray starts", "in a worker"],
)
def test_a_refusal_ends_the_command_with_one_line(own_tiny, tmp_path, change, env, message):
    edit_json(own_tiny / "config.json", **change)
    with Server(tmp_path, own_tiny, "--port", 0, env=users_environment(**env)) as server:
        assert server.process.wait(200) == 1
    assert server.output.splitlines()[-1].startswith("seriatim: ")
    assert message in server.output.splitlines()[-1]


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_file_that_was_cut_short_is_named_before_ray_starts(own_tiny, tmp_path, name):
    path = own_tiny / name
    path.write_bytes(path.read_bytes()[:-100])
    with Server(tmp_path, own_tiny, "--port", 0, env=users_environment()) as server:
        assert server.process.wait(200) == 1
    assert str(path) in server.output.splitlines()[-1]
    assert "Starting Ray" not in server.output


def test_a_port_in_use_is_refused(cluster, tiny, tmp_path):
    with Server(tmp_path, tiny, "--port", cluster.port) as server:
        assert server.process.wait(60) == 1
    assert f"cannot listen on 127.0.0.1 port {cluster.port}" in server.output


@pytest.mark.long
def test_joining_a_cluster_and_leaving_it_as_it_was(cluster, tiny, tmp_path):
    flags = [
        "--address",
        cluster.address,
        "--device",
        "cpu",
        "--app-name",
        "guest",
        "--route-prefix",
        "guest/",
        "--shutdown-timeout",
        1,
    ]
    with Server(tmp_path, tiny, *flags).ready() as server:
        assert server.url == f"{cluster.url}/guest"
        assert server.ask({"model": str(tiny), "prompt": "a"})["usage"]["prompt_tokens"] == 1
        with Server(tmp_path, tiny, *flags, "--app-name", "other") as clashing:
            assert clashing.process.wait(90) == 1
            assert "already runs the application 'guest' at /guest" in clashing.output
        event = last_event_after(server, server.process.terminate)
        assert event["error"]["message"] == "the server is shutting down"
    assert server.process.returncode == 0
    assert "guest" not in serve.status().applications


def test_an_address_where_nothing_listens_is_refused(tiny, tmp_path):
    with Server(tmp_path, tiny, "--address", f"127.0.0.1:{free_port()}") as server:
        assert server.process.wait(90) == 1
    assert "cannot reach Ray" in server.output


def example_config():
    return yaml.safe_load((ROOT / "configs" / "smollm2-cpu.yaml").read_text())


def chart_config():
    return serve_config(render("cpu-demo")["RayService"])


@pytest.mark.parametrize("source", [chart_config, pytest.param(example_config, marks=pytest.mark.long)])
def test_serve_deploy_takes_the_cpu_demo(cluster, smollm2, tmp_path, source):
    config = source()
    config["http_options"] = {"host": "127.0.0.1", "port": cluster.port}  # Where Serve is running already.
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    subprocess.run(
        [BIN / "serve", "deploy", "config.yaml", "-a", cluster.dashboard], cwd=tmp_path, check=True
    )
    try:
        client = Client(cluster.url)
        wait_until(lambda: client.get("/health").status_code == 200, "it is healthy", 300)
        assert "Paris" in text_of(client.ask({"model": smollm2, "messages": QUESTION, "temperature": 0}))
    finally:
        serve.delete("default")


@pytest.fixture
def installed(tmp_path):
    """The Python of a new environment, which borrows this one's dependencies but has Seriatim's wheel."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel], check=True
    )
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python


def test_a_wheel_has_every_module(installed, tmp_path):
    find = [installed, "-c", "import seriatim.workers.runner.model_runner as runner; print(runner.__file__)"]
    (package,) = (tmp_path / "env").glob("lib/*/site-packages/seriatim")
    assert subprocess.check_output(find, cwd=tmp_path, text=True).startswith(str(package))
    for part in ("cluster", "workers", "kernels", "public"):
        folder = package if part == "public" else package / part
        sources = [each.relative_to(ROOT / part) for each in (ROOT / part).rglob("*.py")]
        assert sources and [each for each in sources if not (folder / each).exists()] == []


@pytest.mark.long
def test_a_wheel_serves_from_outside_the_checkout(installed, tiny, tmp_path):
    with Server(
        tmp_path,
        tiny,
        "--port",
        0,
        "--shutdown-timeout",
        0,
        command=installed.with_name("seriatim"),
        env=users_environment(),
    ) as server:
        assert server.ready().ask({"prompt": "a", "ignore_eos": True})["usage"]["completion_tokens"] == 16
        event = last_event_after(server, lambda: os.killpg(server.process.pid, signal.SIGTERM))
        assert "shutting down" in event["error"]["message"]
    assert server.process.returncode == 0, server.output


@pytest.mark.long
def test_the_manuals_python_example_runs(smollm2, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "running.md").read_text(), re.DOTALL)
    result = subprocess.run(
        [sys.executable, "-c", example], cwd=tmp_path, env=users_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "The capital of France is Paris." in result.stdout
