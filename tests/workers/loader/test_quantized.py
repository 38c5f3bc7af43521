import json
import shutil

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from seriatim.cluster.config.settings import Settings
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.gptq import Gptq
from seriatim.workers.loader.reader import WeightReader
from tests.support import quantized
from tests.support.checkpoints import edit_json
from tests.support.in_process import InProcess, local_engine

PROBE = {"prompt": list(range(5, 60)), "max_tokens": 8, "seed": 1, "logprobs": 3}


def start(folder, **settings):
    return local_engine(Settings(model=str(folder), max_model_len=64, **settings))


@pytest.fixture
def own(checkpoint, tmp_path):
    return lambda family: shutil.copytree(checkpoint(family), tmp_path / "model")


@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize("desc_act", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_what_autogptq_packs_is_read_as_autogptq_reads_it(tmp_path, group_size, sym, desc_act, bits):
    torch.manual_seed(0)
    rounded = quantized.round_to_integers(
        torch.randn(64, 288), group_size, sym, torch.randperm(288) if desc_act else None, bits
    )
    ours, weight = quantized.gptq_tensors(*rounded, bits=bits)
    layer = quantized.packed_by_autogptq(weight, *rounded[1:], group_size, bits)
    assert {name: each.tolist() for name, each in layer.state_dict().items()} == {
        name: each.tolist() for name, each in ours.items()
    }, "the packer that makes the other tests' checkpoints differs"

    save_file({f"w.{name}": each for name, each in layer.state_dict().items()}, tmp_path / "w")
    gptq = Gptq(None if group_size == -1 else group_size, desc_act, sym, True, bits)
    kernels = CpuKernels()
    read = gptq.read_linear(WeightReader([tmp_path / "w"], torch.float16), "w", (64, 288), range(5, 62))
    kernels.linear(torch.eye(288), kernels.pack_linear(read), out := torch.empty(288, 57))
    assert torch.equal(out.T, quantized.widened_by_autogptq(layer)[5:62])


@pytest.mark.parametrize("family", ["gpt-oss, MXFP4", "qwen2, GPTQ", "qwen2, GPTQ v2"])
def test_a_model_gives_the_bytes_of_its_widened_twin(checkpoint, family):
    packed, twin = (
        InProcess(checkpoint(family) / part, dtype="float32").ask(PROBE) for part in ("", "widened")
    )
    assert repr(packed["choices"]) == repr(twin["choices"])
    assert packed["system_fingerprint"] != twin["system_fingerprint"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "mxfp4"}, "gpt-oss only"),
        ({"bits": 3}, "bits=3"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"checkpoint_format": "gptq_v2"}, "zero points of model.layers.0.self_attn.q_proj are not all 8"),
        ({"group_size": 12}, "group_size=12"),
        ({"group_size": 32}, r"q_proj.scales has shape \(2, 96\)"),
        ({"group_size": 56}, "g_idx does not put 56 inputs in each group"),
        ({"group_size": "large"}, "group_size"),
        ({"desc_act": "yes"}, "true or false for desc_act"),
        ({"dynamic": {"+:.*down_proj": {"bits": 8}}}, "dynamic="),
    ],
)
def test_a_format_that_is_not_read_is_refused_by_name(own, change, named):
    path = own("qwen2, GPTQ") / "config.json"
    edit_json(path, quantization_config=json.loads(path.read_text())["quantization_config"] | change)
    with pytest.raises(StartupError, match=named):
        start(path.parent)


@pytest.mark.parametrize(
    ("family", "tensor", "change", "named"),
    [
        ("qwen2, GPTQ with desc_act", "1.mlp.down_proj.bias", lambda t: t + 1, "down_proj.bias"),
        ("qwen2, GPTQ", "1.mlp.up_proj.qweight", lambda t: t.float(), "of type F32"),
        (
            "qwen3-moe, GPTQ",
            "1.mlp.experts.3.up_proj.g_idx",
            lambda t: t.flip(0),
            "experts.3.gate_proj and its up_proj",
        ),
        ("gpt-oss, MXFP4", "1.mlp.experts.down_proj_scales", lambda t: t.bfloat16(), "of type BF16"),
    ],
)
def test_a_tensor_that_would_be_misread_is_named(own, family, tensor, change, named):
    weights = load_file((folder := own(family)) / "model.safetensors")
    name = f"model.layers.{tensor}"
    save_file(weights | {name: change(weights[name])}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match=named):
        start(folder)


def test_the_flag_may_name_the_format_and_cannot_change_it(checkpoint, tiny):
    gptq = checkpoint("qwen2, GPTQ")
    assert start(gptq, quantization="gptq_marlin").runner.fingerprint == start(gptq).runner.fingerprint
    with pytest.raises(StartupError, match="is mxfp4, but the checkpoint's weights are gptq"):
        start(gptq, quantization="mxfp4")
    with pytest.raises(StartupError, match="are not quantised"):
        start(tiny, quantization="gptq")
    with pytest.raises(ValidationError, match="'gguf' is not supported"):
        start(gptq, quantization="gguf")


def test_an_older_checkpoint_keeps_its_settings_in_a_file_of_their_own(checkpoint, own):
    folder = own("qwen2, GPTQ")
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "sym": True}))
    with pytest.raises(StartupError, match="--quantization gptq reads"):
        start(folder)
    assert (
        start(folder, quantization="gptq").runner.fingerprint
        == start(checkpoint("qwen2, GPTQ")).runner.fingerprint
    )
