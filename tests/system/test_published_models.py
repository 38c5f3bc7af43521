"""Granite, OLMo 2, and SmolLM2 as AutoGPTQ quantises it, through real actors.

All are left to `make test-long`.
"""

import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import checkpoints, quantized
from tests.support.client import user
from tests.support.in_process import InProcess
from tests.support.on_ray import App
from tests.support.oracle import PASSAGE, errors
from tests.system.matrix import essence

pytestmark = pytest.mark.long
_CHAT = {"logprobs": True, "top_logprobs": 3, "template_date": "2030-01-02", "max_tokens": 16, "seed": 5}
CAPITAL = {**_CHAT, "messages": user("What is the capital of France?"), "temperature": 0}
PROBES = [CAPITAL, {**_CHAT, "messages": user(f"Sum this up: {PASSAGE}"), "temperature": 0.8, "n": 2}]
CROWD = [{"prompt": PASSAGE[start:][: 9 * start + 5], "max_tokens": 3 + start} for start in range(8)]


def check_every_way(cluster, model, expected, **settings):
    with App(cluster, "published", model, max_model_len=1024, **settings) as app:
        cold = app.ask_together([*CROWD[:4], *PROBES, *CROWD[4:]], stream=True)[4:-4]
        warm = [app.ask(probe) for probe in PROBES]
    assert warm[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 64
    assert "Paris" in warm[0]["choices"][0]["message"]["content"]
    assert [essence(reply) for reply in cold] == [essence(reply) for reply in warm] == expected


def plain_answers(model):
    api = InProcess(model, max_model_len=1024, enable_prefix_caching=False, max_num_seqs=1)
    return [essence(api.ask(probe)) for probe in PROBES]


@pytest.fixture(scope="module")
def granite():
    return snapshot_download(checkpoints.GRANITE, allow_patterns=["*.json", "*.safetensors"])


@pytest.fixture(scope="module")
def granite_answers(granite):
    return plain_answers(granite)


# transformers' own bfloat16 run is off from its float32 run by a mean 0.065.
@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.065), ("float32", 1e-4)])
def test_granite_agrees_with_transformers(granite, dtype, limit):
    found = errors(granite, AutoTokenizer.from_pretrained(granite).encode(PASSAGE * 2), dtype=dtype).mean()
    print(f"mean error {found:.6f}")
    assert found < limit


@pytest.mark.parametrize("spread", [False, True], ids=["by column", "by expert"])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_granite_gives_the_same_bytes(cluster, granite, granite_answers, ranks, spread):
    check_every_way(
        cluster, granite, granite_answers, tensor_parallel_size=ranks, enable_expert_parallel=spread
    )


def test_olmo_2_agrees_with_transformers_and_gives_the_same_bytes_in_two_stages(cluster):
    model = snapshot_download(checkpoints.OLMO2, allow_patterns=["*.json", "*.safetensors"])
    found = errors(model, AutoTokenizer.from_pretrained(model).encode(PASSAGE), dtype="float32").mean()
    print(f"mean error {found:.6f}")
    assert found < 1e-4
    check_every_way(cluster, model, plain_answers(model), pipeline_parallel_size=2)


@pytest.fixture(scope="module", params=[False, True], ids=["in order", "desc_act"])
def smollm2_gptq(request, tmp_path_factory):
    """AutoGPTQ's algorithm and its packer, with Qwen's settings. The last group of 576 inputs is short."""
    source = snapshot_download(checkpoints.SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    folder = shutil.copytree(source, tmp_path_factory.mktemp("gptq") / "model")
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    solvers = {}
    tokenizer = AutoTokenizer.from_pretrained(source)
    topics = [
        "tides",
        "bread",
        "sorting a list in Python",
        "the Roman empire",
        "a lost dog",
        "rain",
        "Japan",
        "chess",
    ]
    chats = [user(f"Write about {topic}.") for topic in topics]
    prompts = tokenizer.apply_chat_template(
        chats,
        add_generation_prompt=True,
        padding=True,
        tokenizer_kwargs={"padding_side": "left"},
        return_tensors="pt",
    )
    torch.manual_seed(0)
    text = model.generate(**prompts, do_sample=True, min_new_tokens=160, max_new_tokens=160)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            solvers[f"{name}.weight"] = solver = quantized.autogptq("quantization.gptq").GPTQ(module)
            solver.quantizer.configure(4, perchannel=True, sym=True)
            module.register_forward_hook(lambda _, given, out, solver=solver: solver.add_batch(given[0], out))
    with torch.no_grad():
        model.model(text)

    def convert(name, tensor):
        if (solver := solvers.pop(name, None)) is None:
            return None
        with mock.patch.object(torch.cuda, "synchronize"):
            found = solver.fasterquant(percdamp=0.1, group_size=128, actorder=request.param)
        layer = quantized.packed_by_autogptq(solver.layer.weight.data, *found, 128)
        tensors = {name.replace("weight", key): each for key, each in layer.state_dict().items()}
        return tensors, quantized.widened_by_autogptq(layer)

    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": request.param}
    quantized.rewrite(folder, convert, settings)
    return folder


def test_smollm2_in_gptq_matches_its_widened_weights(smollm2_gptq):
    prompt = AutoTokenizer.from_pretrained(smollm2_gptq).encode(PASSAGE)
    assert errors(smollm2_gptq, prompt, dtype="float32").mean() < 1e-4
    assert errors(smollm2_gptq, prompt).mean() < 0.022


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_smollm2_in_gptq_gives_the_same_bytes(cluster, smollm2_gptq, ranks):
    check_every_way(cluster, smollm2_gptq, plain_answers(smollm2_gptq), tensor_parallel_size=ranks)
