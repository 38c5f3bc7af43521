import pytest
import torch

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.models.whole_sequence import logits_of
from seriatim.workers.protocol.sampling_params import SamplingParams
from tests.support.checkpoints import FAMILIES
from tests.support.in_process import local_engine


@pytest.mark.parametrize("family", FAMILIES)
def test_with_no_runner_the_logits_are_those_of_a_decode(checkpoint, family):
    engine = local_engine(Settings(model=str(checkpoint(family)), max_model_len=128))
    prompt = tuple(range(5, 55))
    request = EngineRequest("r", (Choice(prompt, SamplingParams(4, ignore_eos=True)),))
    output = [record.token_id for record in engine.generate([request])["r"][0]]
    last = engine.runner.logits([0]).clone()
    assert engine.runner.model.is_repeatable
    whole = logits_of(engine.runner.model, [*prompt, *output[:-1]])
    assert torch.equal(whole[-1:].view(torch.int32), last.view(torch.int32))
