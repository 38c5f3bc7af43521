"""transformers in float32, on a checkpoint or on its widened twin."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.protocol.sampling_params import SamplingParams
from tests.support.in_process import local_engine

PASSAGE = (
    "Tides are the rise and fall of the sea, caused by the pull of the Moon and the Sun. Most coasts see two "
    "high tides a day, about twelve hours and twenty-five minutes apart. When the three bodies line up, the "
    "range is greatest: these are spring tides. def area(r):\n    return 3.14159 * r ** 2\n"
)


def errors(model, prompt, device=None, output=24, **settings):
    """How far each logprob, over the prompt and a sampled output, is from transformers' in float32."""
    params = SamplingParams(max_tokens=output, temperature=1.0, logprobs=3, prompt_logprobs=3)
    engine = local_engine(Settings(model=str(model), max_model_len=512, **settings), device)
    (records,) = engine.generate([EngineRequest("r", (Choice(tuple(prompt), params),))])["r"]
    tokens = [prompt[0], *(record.token_id for record in records)]
    assert tokens[: len(prompt)] == prompt
    with torch.no_grad():
        twin = Path(model, "widened")
        oracle = AutoModelForCausalLM.from_pretrained(twin if twin.exists() else model, dtype=torch.float32)
        expected = oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return torch.tensor(
        [
            abs(value - float(expected[position, token]))
            for position, record in enumerate(records)
            for token, value in [(record.token_id, record.logprob), *record.top]
        ]
    )
