"""Draft models and EAGLE-3 heads."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.devices.host import Host
from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.spec_decode import model_proposer
from seriatim.workers.spec_decode.draft_length import DraftLength
from tests.support import eagle, simulated_gpu
from tests.support.checkpoints import edit_json
from tests.support.in_process import InProcess, local_engine
from tests.support.ranks import on_ranks
from tests.system import matrix


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    """Beside a toy, no model is small enough to be worth running."""
    monkeypatch.setattr(DraftLength, "choose", lambda self, tokens, most: min(most, 3))


def request(temperature=0.0, length=20, count=30):
    params = SamplingParams(count, seed=4, temperature=temperature, logprobs=1, ignore_eos=True)
    return EngineRequest("r", (Choice(tuple(5 + index % 300 for index in range(length)), params),))


def settings_for(model, draft=None, **others):
    speculation = {"speculative_config": {"model": str(draft)}} if draft else {}
    return Settings(model=str(model), **{"max_model_len": 400, **speculation, **others})


@pytest.mark.parametrize("family", ["llama", "gpt-oss"])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_copy_of_the_model_is_always_right_even_when_sampling(checkpoint, family, temperature):
    """The prompt takes the draft model two passes."""
    model = checkpoint(family)
    asked = [request(temperature, 300)]
    drafting = local_engine(settings_for(model, model))
    assert repr(drafting.generate(asked)) == repr(local_engine(settings_for(model)).generate(asked))
    counts = drafting.scheduler.draft_counts
    assert counts.num_accepted == counts.num_drafted > 15


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_heads_drafts_are_those_of_transformers_modules(tiny, tmp_path, is_nested):
    head = eagle.Head(is_nested)
    engine = local_engine(
        settings_for(tiny, head.save(tmp_path / "head"), dtype="float32", max_num_batched_tokens=8)
    )
    proposer = engine.runner._drafts._proposer
    propose = proposer.propose
    seen = []
    proposer.propose = lambda asked: [seen.append((list(asked[0].tokens), *propose(asked))) or seen[-1][1]]
    engine.generate([request(count=12)])
    target = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    assert len(seen) > 5 and len({token for _, draft in seen for token in draft}) > 5
    assert [draft for _, draft in seen] == [head.draft(target, tokens, len(draft)) for tokens, draft in seen]
    assert engine.runner.model.is_repeatable


@pytest.fixture(params=["draft model", "head"])
def draft(request, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(model_proposer, "CONTEXT", 64)  # So that it has to start again, often.
    return tiny if request.param == "draft model" else eagle.Head(False).save(tmp_path / "head")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_drafts_join_the_matrix(tiny, draft, device):
    expected = matrix.alone(InProcess(tiny, **matrix.SHARED, **matrix.PLAIN))
    settings = {"speculative_config": {"model": str(draft)}, "max_num_seqs": 3, "max_num_batched_tokens": 50}
    with simulated_gpu.installed(cpu_kernels=True):
        api = InProcess(tiny, **(matrix.GPU if device == "cuda" else {}) | matrix.SHARED | settings)
        replies = api.ask_together(list(matrix.REQUESTS.values()), stream=True)
    assert dict(zip(matrix.REQUESTS, map(matrix.essence, replies), strict=True)) == expected
    assert api.drafts().num_drafted > 50


def test_three_ranks_draft_alike(tiny, draft):
    config = open_checkpoint(settings_for(tiny, draft)).config

    def generate(group):
        runner = ModelRunner(config, Host(CpuKernels()), group.over_gloo())
        runner.allocate_cache(30)
        engine = LocalEngine(runner)
        return repr(engine.generate([request()])), engine.scheduler.draft_counts.num_drafted > 10

    assert on_ranks(3, generate) == [(repr(local_engine(settings_for(tiny)).generate([request()])), True)] * 3


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"vocab_size": 50_000}, "tokenizer has 50000 tokens"),
        ({"target_hidden_size": 8}, "another width"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 9]}, "the served model has 2"),
        ({"norm_before_fc": True}, "norm_before_fc"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tiny, tmp_path, change, said):
    folder = eagle.Head(False).save(tmp_path / "head")
    edit_json(folder / "config.json", **change)
    with pytest.raises(StartupError, match=f"--speculative-config.*{said}"):
        open_checkpoint(settings_for(tiny, folder))
