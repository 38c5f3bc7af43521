import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from seriatim.cluster.protocol.errors import RequestError
from seriatim.kernels.reference.backend import ReferenceKernels
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.host import Host
from tests.support import adapters, simulated_gpu
from tests.support.checkpoints import edit_json
from tests.support.in_process import InProcess
from tests.support.oracle import errors

PROMPT = list(range(40, 110))
_ATTENTION = {"target_modules": ["q_proj", "o_proj"]}
_STACKS = _ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "every projection": ("llama3", {}),
    "some, in one layer": ("qwen3", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}),
    "patterns": (
        "llama",
        {"rank_pattern": {"v_proj": 13, "0.mlp.up_proj": 1}, "alpha_pattern": {"o_proj": 3}},
    ),
    "rsLoRA": ("llama", {"r": 16, "use_rslora": True}),
    "fused projections": ("phi3", {"target_modules": "all-linear"}),
    "a quantised base": ("qwen2, GPTQ with desc_act", {}),
    "experts": ("qwen3-moe", _STACKS),
    "experts whose gates alternate": ("gpt-oss", _STACKS),
    "quantised experts": ("gpt-oss, MXFP4", _STACKS),
    "recurrent layers": ("qwen3.5", {"target_modules": "all-linear"}),
    "Qwen3-Next's projections": ("qwen3-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj"]}),
    "latent attention": (
        "deepseek-v3",
        {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]},
    ),
    "Gemma 4": ("gemma4, per-layer inputs", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_peft(checkpoint, tmp_path, case):
    family, options = CASES[case]
    model = checkpoint(family)
    adapter = adapters.build(tmp_path, model, **options)
    assert errors(model, PROMPT, adapter=adapter, output=6, dtype="float32").max() < 3e-4
    with torch.no_grad():
        with_it, without = (
            each(torch.tensor([PROMPT])).logits
            for each in (adapters.oracle(model, adapter), adapters.base_of(model))
        )
    assert (with_it - without).abs().max() > 0.05


@pytest.mark.parametrize("case", ["patterns", "experts"])
def test_so_do_the_reference_and_triton_kernels(checkpoint, tmp_path, case):
    family, options = CASES[case]
    model = checkpoint(family)
    settings = {"adapter": adapters.build(tmp_path, model, **options), "dtype": "float32", "output": 2}
    assert errors(model, PROMPT, Host(ReferenceKernels()), **settings).max() < 1e-4
    if case == "patterns":  # The kernels' own tests have groups of experts.
        with simulated_gpu.installed():
            found = errors(model, PROMPT[:5], Gpu(torch.float32), max_num_seqs=8, max_loras=2, **settings)
        assert found.max() < 1e-4


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return adapters.build(tmp_path_factory.mktemp("adapter"), tiny)


def serving(model, folder, **settings):
    return InProcess(model, max_model_len=128, enable_lora=True, lora_modules=[f"a={folder}"], **settings)


def test_experts_saved_one_by_one_equal_their_stack(checkpoint, tmp_path):
    model = checkpoint("qwen3-moe")
    stacked = adapters.build(tmp_path / "stacked", model, **_STACKS)
    apart = shutil.copytree(stacked, tmp_path / "apart")
    tensors = load_file(stacked / "adapter_model.safetensors")
    for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
        a = tensors.pop(name).chunk(8)
        b = tensors.pop(name.replace("lora_A", "lora_B")).unflatten(1, (-1, 8)).unbind(2)
        for expert in range(8):
            halves = (
                {"gate": b[expert][:40], "up": b[expert][40:]} if len(b[0]) == 80 else {"down": b[expert]}
            )
            for kind, own in halves.items():
                prefix = f"{name.partition('experts')[0]}experts.{expert}.{kind}_proj"
                tensors |= {
                    f"{prefix}.lora_A.weight": a[expert].clone(),
                    f"{prefix}.lora_B.weight": own.clone().contiguous(),
                }
    save_file(tensors, apart / "adapter_model.safetensors")
    body = {"model": "a", "prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 0}
    first, second = (
        serving(model, each, dtype="float32").ask(body)["choices"][0]["logprobs"]["token_logprobs"][1:]
        for each in (stacked, apart)
    )
    assert first == pytest.approx(second, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "biases"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base model"),
        ({"lora_alpha": "big"}, "lora_alpha needs a number"),
        ({"alpha_pattern": {"(": 1}}, "no regex"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tiny, adapter, tmp_path, change, named):
    edit_json(shutil.copytree(adapter, tmp_path / "a") / "adapter_config.json", **change)
    with pytest.raises(RequestError, match=named):
        serving(tiny, tmp_path / "a")


_Q = "base_model.model.model.layers.0.self_attn.q_proj"


def _pair(module, depth=72, width=72, rank=4):
    return {
        f"{module}.lora_A.weight": torch.ones(rank, depth),
        f"{module}.lora_B.weight": torch.ones(width, rank),
    }


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        (_pair(_Q, depth=64), "takes 64 inputs to 72 outputs, and the model's 72 to 72"),
        (_pair(_Q, rank=17), "has rank 17, and --max-lora-rank is 16"),
        (_pair(_Q.replace(".0.", ".2.")), "layers.2.self_attn.q_proj, which is not one of"),
        (_pair("base_model.model.lm_head", width=371), "lm_head, which is not one of"),
        ({f"{_Q}.lora_magnitude_vector": torch.ones(72)}, "not a lora_A or lora_B matrix"),
        ({f"{_Q}.lora_B.weight": torch.ones(72, 3)}, "of the same rank"),
        ({f"{_Q}.lora_B.weight": torch.full((72, 4), torch.nan)}, "not finite"),
    ],
    ids=range(7),
)
def test_one_that_does_not_fit_is_an_error_that_disturbs_nobody(tiny, adapter, tmp_path, tensors, named):
    file = shutil.copytree(adapter, tmp_path / "a") / "adapter_model.safetensors"
    save_file(load_file(adapter / file.name) | tensors, file)
    api = serving(tiny, file.parent)
    body = {"prompt": PROMPT, "seed": 1}
    before = api.ask(body)["choices"]
    assert re.search(named, api.refusal(body | {"model": "a"})["message"])
    assert api.ask(body)["choices"] == before


def test_the_fingerprint_covers_the_content_and_not_the_name_or_the_files_layout(tiny, adapter, tmp_path):
    same, other = (shutil.copytree(adapter, tmp_path / name) for name in ("same", "other"))
    config = json.loads((same / "adapter_config.json").read_text())
    (same / "adapter_config.json").write_text(json.dumps(config | {"lora_dropout": 0.5}, indent=7))
    edit_json(other / "adapter_config.json", lora_alpha=9)
    modules = [f"{name}={folder}" for name, folder in zip("abc", (adapter, same, other), strict=True)]
    api = InProcess(tiny, max_model_len=128, enable_lora=True, lora_modules=modules)
    replies = [api.ask({"model": name, "prompt": PROMPT, "max_tokens": 1}) for name in ("tiny", *"abc")]
    assert [reply["model"] for reply in replies] == ["tiny", *"abc"]
    base, a, b, c = (reply["system_fingerprint"] for reply in replies)
    assert a == b and len({base, a, c}) == 3
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 64, 0]
    listed = api.get("/v1/models").json()["data"]
    assert [(each["id"], each.get("parent")) for each in listed][1:] == [(name, "tiny") for name in "abc"]
