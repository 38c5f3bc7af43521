"""New weights and sleep, on each rank. tests/system has them through a server."""

import contextlib
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.control.sources import as_tensor_data, read_folder
from seriatim.cluster.protocol.state import Version
from seriatim.workers.protocol.tensors import WeightSet
from seriatim.workers.startup import live_weights
from tests.support import checkpoints, simulated_gpu
from tests.support.in_process import InProcess
from tests.support.threaded import Threaded
from tests.system import matrix

REQUESTS = {name: matrix.REQUESTS[name] for name in ("choices", "scored choices")}
# The simulated GPU has the CPU's kernels, whose compressed bfloat16 weights vary in size.
_IN_PLACE = matrix.GPU | {"dtype": "float16"}


def from_folder(folder, served):
    return read_folder(str(folder), Settings(model=str(served), **matrix.SHARED), lambda value: value)


def verdicts(api, version):
    api.call("propose_weights", version, False)
    return set(api.call("weights_verdict", True))


def update(api, version):
    assert verdicts(api, version) == {""}
    engine = api.source.engine
    (engine.fingerprint,) = set(api.call("switch_weights"))
    engine.scheduler.reset_cache(engine.fingerprint, Version(1))


def fresh(folder, dtype="auto"):
    return matrix.alone(InProcess(folder, **matrix.SHARED, dtype=dtype), REQUESTS)


@contextlib.contextmanager
def serving(model, **settings):
    with simulated_gpu.installed(cpu_kernels=True):
        api = Threaded(model, **matrix.SHARED, num_gpu_blocks_override=60, **settings)
        try:
            yield api
        finally:
            api.on_each(lambda rank: simulated_gpu.stop())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("llama", matrix.GPU | matrix.DRAFTS),
        ("gpt-oss, MXFP4", {"tensor_parallel_size": 3, "enable_expert_parallel": True}),
        ("qwen3-moe, GPTQ", _IN_PLACE),
        ("qwen3-next", _IN_PLACE),
        ("deepseek-v3", _IN_PLACE),
    ],
    ids=range(6),
)
def test_after_an_update_every_byte_is_a_fresh_servers(checkpoint, tmp_path, family, settings):
    old, new = checkpoint(family), checkpoints.build(tmp_path, family, seed=1)
    before, after = (fresh(each, settings.get("dtype", "auto")) for each in (old, new))
    assert not set(before.values()) & set(after.values())
    with serving(old, **settings) as api:
        assert matrix.alone(api, REQUESTS) == before
        graphs = api.workers[0].runner._graph_runner._replays
        update(api, from_folder(new, old))
        assert matrix.alone(api, REQUESTS) == after
        assert settings is not _IN_PLACE or api.workers[0].runner._graph_runner._replays is graphs


def test_and_so_it_is_with_no_room_for_two_copies(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(live_weights, "free_memory", lambda: 0)
    with serving(tiny) as api:
        update(api, from_folder(checkpoints.build(tmp_path, "llama", seed=1), tiny))
        assert matrix.alone(api, REQUESTS) == fresh(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3-moe", "granite-moe", "gpt-oss"])
def test_a_trainer_may_send_transformers_own_parameters(checkpoint, tmp_path, family):
    new = AutoModelForCausalLM.from_pretrained(
        checkpoints.build(tmp_path, family, seed=1), dtype=torch.float32
    )
    with serving(checkpoint(family)) as api:
        update(api, WeightSet(None, as_tensor_data(new.named_parameters()), covers_all=True))
        assert matrix.alone(api, REQUESTS) == fresh(tmp_path)


_UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("settings", [{}, matrix.GPU], ids=["cpu", "cuda"])
def test_weights_that_do_not_fit_change_nothing(tiny, tmp_path, settings):
    new = load_file(checkpoints.build(tmp_path, "llama", seed=1) / "model.safetensors")
    wrong = {
        f"{_UP} has shape (99, 72)": new | {_UP: new[_UP][1:]},
        f"lacks 1 of the model's tensors: {_UP}": {name: each for name, each in new.items() if name != _UP},
        "does not call for: model.extra": new | {"model.extra": new[_UP]},
        _UP: new | {_UP: new[_UP].int()},
    }
    expected = fresh(tiny)
    with serving(tiny, **settings) as api:
        for problem, tensors in wrong.items():
            (verdict,) = verdicts(api, WeightSet(None, as_tensor_data(tensors), covers_all=True))
            assert problem in verdict
        assert matrix.alone(api, REQUESTS) == expected


def test_a_folder_of_another_config_is_refused(tiny, own_tiny):
    checkpoints.edit_json(own_tiny / "config.json", rms_norm_eps=0.1)
    with pytest.raises(ValueError, match="differs from the served model's in rms_norm_eps"):
        from_folder(own_tiny, tiny)


@pytest.mark.parametrize("settings", [{}, matrix.GPU], ids=["cpu", "cuda"])
def test_sleep_frees_the_cache_and_the_weights_and_an_update_may_come_meanwhile(tiny, tmp_path, settings):
    expected = fresh(checkpoints.build(tmp_path, "llama", seed=1))
    with serving(tiny, **settings) as api:
        matrix.alone(api, REQUESTS)
        runner = api.workers[0].runner
        cache = weakref.ref(runner.caches[0].keys.untyped_storage())
        weights = [weakref.ref(each.packed.untyped_storage()) for each in runner.model.linears]
        api.call("set_awake", True, False)
        gc.collect()
        assert cache() is None and all(each() is not None for each in weights)
        api.call("set_awake", False, False)
        assert all(each() is None for each in weights)
        update(api, from_folder(tmp_path, tiny))
        api.call("set_awake", True, True)
        assert matrix.alone(api, REQUESTS) == expected
