"""A trainer against a real deployment of two engines: pauses, sleep, new weights and adapters."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from seriatim.cluster.protocol.errors import RequestError
from seriatim.train import Model
from tests.support import adapters, checkpoints
from tests.support.client import Client
from tests.support.in_process import InProcess
from tests.support.on_ray import App, descendants, in_mid_stream, is_gone, num_ready, wait_until
from tests.system import matrix

LIMITS = {"max_model_len": 4000, "num_gpu_blocks_override": 2000}
ON = {"weight_transfer_config": {"backend": "nccl"}, "enable_sleep_mode": True, "enable_lora": True}
REQUESTS = {name: matrix.REQUESTS[name] for name in ("choices", "long greedy", "scored choices", "response")}
LONG = {"prompt": [5, 6], "max_tokens": 3000, "ignore_eos": True, "seed": 1, "logprobs": 0}
LONG |= {"return_token_ids": True}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return checkpoints.build(tmp_path_factory.mktemp("other"), "llama", seed=1)


@pytest.fixture(scope="module")
def deployed(cluster, tiny):
    wait_until(lambda: not descendants("ray::Worker"), "earlier tests' workers are gone")
    settings = {
        "data_parallel_size": 2,
        "threads_per_worker": 1,
        "routing_policy": "round_robin",
        "max_open_requests": 8,
    }
    with App(
        cluster, "trained", tiny, api_key="key", allow_runtime_lora_updating=True, **ON, **LIMITS, **settings
    ) as app:
        wait_until(lambda: num_ready(app) == 2, "both engines are ready")
        yield app


@pytest.fixture
def app(deployed, tiny):
    yield deployed
    for path in ("/resume", "/wake_up"):
        call(deployed, path)
    reload(deployed, tiny, weight_version="default")


def call(app, path, body=None):
    response = app.request("POST", path, json=body)
    assert response.status_code == 200, response.text
    return response


def reloading(folder, **others):
    return {"method": "reload_weights", "kwargs": {"weights_path": str(folder), **others}}


def reload(app, folder, **others):
    call(app, "/collective_rpc", reloading(folder, **others))


@functools.cache
def fresh(folder):
    return InProcess(folder, **LIMITS)


def check_serves(app, folder):
    """The engines take turns, so each request is sent twice."""
    for body in REQUESTS.values():
        assert {matrix.essence(app.ask(body)) for _ in range(2)} == {matrix.essence(fresh(folder).ask(body))}


def test_a_kept_request_has_each_versions_own_logprobs(app, tiny, other):
    def update():
        call(app, "/pause?mode=keep&clear_cache=false")
        assert app.get("/is_paused").json() == {"is_paused": True}
        reload(app, other, weight_version="step 1")
        call(app, "/resume")

    check_serves(app, tiny)
    (choice,) = in_mid_stream(app, LONG, update)["choices"]
    spans = choice["weight_versions"]
    assert [each["version"] for each in spans] == ["default", "step 1"]
    assert 0 == spans[0]["start"] < spans[0]["end"] == spans[1]["start"] < spans[1]["end"] == 3000
    for span, folder in zip(spans, (tiny, other), strict=True):
        scored = fresh(folder).ask(
            {"prompt": [5, 6, *choice["token_ids"]], "echo": True, "logprobs": 0, "max_tokens": 0}
        )
        own = slice(span["start"], span["end"])
        assert (
            choice["logprobs"]["token_logprobs"][own]
            == scored["choices"][0]["logprobs"]["token_logprobs"][2:][own]
        )
        assert span["system_fingerprint"] == scored["system_fingerprint"]
    assert app.get("/weight_info").json() == {"weight_version": "step 1"}
    check_serves(app, other)


def test_a_pause_may_abort_or_wait_and_holds_new_requests_even_on_a_full_server(app, tiny):
    (whole,) = fresh(tiny).ask(LONG)["choices"]
    (cut,) = in_mid_stream(app, LONG, lambda: call(app, "/pause"))["choices"]
    assert cut["finish_reason"] == "abort"
    assert cut["token_ids"] == whole["token_ids"][: len(cut["token_ids"])] != whole["token_ids"]
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(app.ask_together, [LONG | {"max_tokens": 3}] * 8)
        wait_until(lambda: sum(each.num_waiting for each in app.statuses().values()) == 8, "they wait")
        assert app.post(LONG).status_code == 429
        call(app, "/resume")
        assert {tuple(each["choices"][0]["token_ids"]) for each in held.result()} == {
            tuple(whole["token_ids"][:3])
        }
    (waited,) = in_mid_stream(app, LONG, lambda: call(app, "/pause?mode=wait"))["choices"]
    assert waited["token_ids"] == whole["token_ids"]


def test_sleep_keeps_a_stream_and_a_reset_empties_the_cache(app, tiny):
    def sleep():
        call(app, "/sleep?level=2&mode=keep")
        assert call(app, "/wake_up?tags=weights").json()["status"] == "sleeping"
        assert app.get("/is_sleeping").json() == {"is_sleeping": True}
        call(app, "/wake_up?tags=kv_cache")

    assert matrix.essence(in_mid_stream(app, LONG, sleep)) == matrix.essence(fresh(tiny).ask(LONG))

    def count_cached():
        return [
            app.ask(REQUESTS["long greedy"])["usage"]["prompt_tokens_details"]["cached_tokens"]
            for _ in range(2)
        ]

    count_cached()
    assert count_cached() == [256, 256]
    call(app, "/reset_prefix_cache")
    assert count_cached() == [0, 0]


def test_an_update_is_all_or_nothing(app, tiny, other, tmp_path):
    tensors = load_file(other / "model.safetensors")
    name, *rest = tensors
    lacking = shutil.copytree(other, tmp_path / "lacking")
    save_file({each: tensors[each] for each in rest}, lacking / "model.safetensors")
    assert name in app.refusal(reloading(lacking), "/collective_rpc")["message"]
    assert "not a folder" in app.refusal(reloading(tmp_path / "none"), "/collective_rpc")["message"]
    assert app.refusal({"method": "execute"}, "/collective_rpc")["param"] == "method"
    with pytest.raises(RequestError, match="has shape"):
        app.handle.update_weights.remote(tensors | {name: tensors[name][1:]}).result()
    app.handle.start_weight_update.remote().result()
    app.handle.update_weights.remote({name: tensors[name]}).result()
    check_serves(app, tiny)  # As it would be if the trainer had died here.
    with pytest.raises(RequestError, match="lacks"):
        app.handle.finish_weight_update.remote().result()
    info = {"master_address": "127.0.0.1", "master_port": 9, "rank_offset": 1, "world_size": 2}
    assert "needs a GPU" in app.refusal({"init_info": info}, "/init_weight_transfer_engine")["message"]
    assert Client(app.url).request("POST", "/pause").status_code == 401
    check_serves(app, tiny)


def test_a_replaced_engine_has_the_pushed_weights_and_the_loaded_adapters(app, tiny, tmp_path):
    model = Model.from_pretrained(tiny, cpu_instructions="portable")
    (-model(torch.arange(40, 90)).sum()).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.push(app.handle)
    model.save_pretrained(trained := tmp_path / "trained")
    check_serves(app, trained)

    first, second = (adapters.build(tmp_path / str(seed), tiny, seed) for seed in (1, 2))
    local = InProcess(trained, enable_lora=True, lora_modules=[f"a={first}", f"b={second}"], **LIMITS)
    load = functools.partial(call, app, "/v1/load_lora_adapter")
    load({"lora_name": "a", "lora_path": str(first)})
    assert (
        "already"
        in app.refusal({"lora_name": "a", "lora_path": str(second)}, "/v1/load_lora_adapter")["message"]
    )
    unfit = adapters.build(tmp_path / "unfit", tiny, r=17)
    assert (
        "rank 17"
        in app.refusal({"lora_name": "c", "lora_path": str(unfit)}, "/v1/load_lora_adapter")["message"]
    )
    assert [each["id"] for each in app.get("/v1/models").json()["data"]] == ["tiny", "a"]
    expected = [local.ask(LONG | {"model": name}) for name in "ab"]

    def replace_the_adapter_and_kill_every_worker():
        workers = descendants("ray::Worker")
        call(app, "/pause?mode=keep")
        load({"lora_name": "a", "lora_path": str(second), "load_inplace": True})
        for folder in (first, second):
            shutil.rmtree(folder)
        for worker in workers:
            worker.kill()
        wait_until(lambda: all(map(is_gone, workers)), "they are gone")
        call(app, "/resume")

    during = in_mid_stream(app, LONG | {"model": "a"}, replace_the_adapter_and_kill_every_worker)
    assert matrix.essence(during) == matrix.essence(expected[0])
    assert sum(each.num_resumed for each in app.statuses().values()) == 1
    assert matrix.essence(app.ask(LONG | {"model": "a"})) == matrix.essence(expected[1] | {"model": "a"})
    wait_until(lambda: num_ready(app) == 2, "both engines are ready")
    check_serves(app, trained)
    call(app, "/v1/unload_lora_adapter", {"lora_name": "a"})
    assert app.post(LONG | {"model": "a"}).status_code == 404


@pytest.mark.long
def test_an_update_at_two_ranks_with_spread_experts(cluster, checkpoint, tmp_path):
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with App(cluster, "spread", checkpoint("qwen3-moe"), **ON, **LIMITS, **layout) as app:
        check_serves(app, checkpoint("qwen3-moe"))
        reload(app, checkpoints.build(tmp_path, "qwen3-moe", seed=1))
        check_serves(app, tmp_path)
        assert "--allow-runtime-lora-updating" in app.post({}, "/v1/load_lora_adapter").text


@pytest.mark.long
def test_a_new_coordinator_knows_the_state_and_has_the_adapters(cluster, tiny, other, tmp_path):
    settings = adapters.three(tmp_path, tiny) | LIMITS
    body = REQUESTS["choices"] | {"model": "b"}
    with App(cluster, "orphaned", tiny, weight_transfer_config={}, **settings) as app:
        reload(app, other, weight_version="step 1")
        (coordinator,) = descendants("ray::ServeReplica:orphaned:Coordinator")
        coordinator.kill()
        wait_until(lambda: app.get("/weight_info").json() == {"weight_version": "step 1"}, "it is replaced")
        call(app, "/resume")  # It waits for the changes before it.
        assert matrix.essence(app.ask(body)) == matrix.essence(InProcess(other, **settings).ask(body))
        reload(app, tiny)
        check_serves(app, tiny)
