import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.cpu.features import matrix_instructions
from seriatim.kernels.reference.backend import ReferenceKernels
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.host import Host
from tests.support import checkpoints, simulated_gpu
from tests.support.oracle import PASSAGE, errors


def random_prompt():
    return torch.randint(0, checkpoints.VOCAB_SIZE, (200,), generator=torch.manual_seed(1)).tolist()


@pytest.mark.parametrize("family", checkpoints.FAMILIES | checkpoints.QUANTIZED)
@pytest.mark.parametrize("device", [None, Host(ReferenceKernels())], ids=["cpu", "reference"])
def test_each_family_agrees_in_float32(checkpoint, family, device):
    # At one position of that model, transformers in float32 is itself 8e-5 from float64.
    limit = 2e-4 if family == "qwen3.5-moe" else 1e-4
    assert errors(checkpoint(family), random_prompt(), device, dtype="float32").max() < limit


@pytest.mark.parametrize(
    "family",
    [
        "llama3",
        "qwen3",
        "gpt-oss, MXFP4",
        "qwen2, GPTQ with desc_act",
        pytest.param("granite-moe", marks=pytest.mark.long),
        pytest.param("qwen3-moe, GPTQ", marks=pytest.mark.long),
    ],
)
def test_the_triton_kernels_agree_in_float32(checkpoint, family):
    model = checkpoint(family)
    with simulated_gpu.installed():
        found = errors(
            model, random_prompt()[:9], Gpu(torch.float32), output=2, dtype="float32", max_num_seqs=8
        )
    assert found.max() < 1e-4


def test_a_config_as_transformers_4_wrote_it_agrees(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama3"), tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config))
    assert errors(folder, random_prompt(), dtype="float32").max() < 1e-4


def test_a_checkpoint_that_contradicts_itself_is_read_as_transformers_reads_it(own_tiny):
    checkpoints.edit_json(own_tiny / "config.json", rope_theta=77.0)  # Beside rope_parameters' own.
    weights = load_file(own_tiny / "model.safetensors")
    head = {"lm_head.weight": weights["model.embed_tokens.weight"].flip(0)}  # Though the config ties them.
    save_file(weights | head, own_tiny / "changed", metadata={"format": "pt"})
    (own_tiny / "changed").replace(own_tiny / "model.safetensors")
    assert errors(own_tiny, random_prompt(), dtype="float32").max() < 1e-4


def test_smollm2_agrees_with_its_inputs_rounded_for_the_matrix_instructions(smollm2):
    """A CPU that has none computes what AVX512-BF16 would."""
    kernels = CpuKernels(2, matrix_instructions() or "emulated")
    prompt = AutoTokenizer.from_pretrained(smollm2).encode(PASSAGE * 2)
    assert errors(smollm2, prompt, Host(kernels)).mean() < 0.022


def test_the_comparison_sees_a_wrong_rope_base(tiny):
    assert errors(tiny, random_prompt(), dtype="float32", hf_overrides={"rope_theta": 1e6}).max() > 0.1


# transformers' own bfloat16 run is off from its float32 run by a mean 0.022.
@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.022), ("float16", 0.022), ("float32", 1e-4)])
def test_smollm2_agrees(smollm2, dtype, limit):
    prompt = AutoTokenizer.from_pretrained(smollm2).encode(PASSAGE * 2)
    assert errors(smollm2, prompt, dtype=dtype).mean() < limit
