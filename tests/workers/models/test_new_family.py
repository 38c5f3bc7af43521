"""The family in CONTRIBUTING.md works as it is written there: one file, and one line in the table."""

import re
import sys
import types

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.models import registry
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.model_runner import ModelRunner
from tests.support.checkpoints import edit_json
from tests.support.on_ray import ROOT
from tests.support.ranks import on_ranks

PROMPT = tuple(range(5, 45))


@pytest.fixture
def parallel(own_tiny, monkeypatch):
    manual = (ROOT / "CONTRIBUTING.md").read_text()
    module = types.ModuleType("seriatim.workers.models.parallel")
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(
        registry.ARCHITECTURES, *re.search(r'The line is `"(\w+)": "(\S+)"`', manual).groups()
    )
    edit_json(own_tiny / "config.json", architectures=["ParallelForCausalLM"], model_type="parallel")
    weights = load_file(own_tiny / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if "post_attention" not in k}, own_tiny / "new")
    (own_tiny / "new").replace(own_tiny / "model.safetensors")
    return own_tiny


def expected_logprobs(llama):
    """Llama's own modules, with the MLP given the attention's input."""
    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    normed = []
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_hook(lambda module, inputs, output: normed.append(output))
        layer.post_attention_layernorm.register_forward_hook(lambda module, inputs, output: normed.pop())
    with torch.no_grad():
        logprobs = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]]


def scored(folder, communicator, **settings):
    config = open_checkpoint(
        Settings(model=str(folder), dtype="float32", max_model_len=64, **settings)
    ).config
    runner = ModelRunner(config, Host(CpuKernels()), communicator)
    runner.allocate_cache(8)
    request = EngineRequest("r", (Choice(PROMPT, SamplingParams(0, prompt_logprobs=0)),))
    return [record.logprob for record in LocalEngine(runner).generate([request])["r"][0]]


def test_it_agrees_with_torch_and_has_the_same_bits_in_chunks_and_on_three_ranks(parallel, tiny):
    alone = scored(parallel, SingleRank())
    assert (torch.tensor(alone) - expected_logprobs(tiny)).abs().max() < 1e-4
    assert scored(parallel, SingleRank(), max_num_batched_tokens=3) == alone
    assert on_ranks(3, lambda group: scored(parallel, group.over_gloo())) == [alone] * 3
