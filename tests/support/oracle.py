"""transformers in float32, on a checkpoint or on its widened twin."""

import torch

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.control.sources import open_adapter
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.protocol.sampling_params import SamplingParams
from tests.support import adapters
from tests.support.in_process import local_engine

PASSAGE = (
    "Tides are the rise and fall of the sea, caused by the pull of the Moon and the Sun. Most coasts see two "
    "high tides a day, about twelve hours and twenty-five minutes apart. When the three bodies line up, the "
    "range is greatest: these are spring tides. def area(r):\n    return 3.14159 * r ** 2\n"
)


def errors(model, prompt, device=None, output=24, adapter=None, **settings):
    """How far each logprob, over the prompt and a sampled output, is from transformers' in float32."""
    params = SamplingParams(max_tokens=output, temperature=1.0, logprobs=3, prompt_logprobs=3)
    settings = Settings(model=str(model), max_model_len=512, enable_lora=adapter is not None, **settings)
    opened = adapter and open_adapter("adapter", str(adapter), settings)
    request = EngineRequest("r", (Choice(tuple(prompt), params),), adapter=opened)
    (records,) = local_engine(settings, device).generate([request])["r"]
    tokens = [prompt[0], *(record.token_id for record in records)]
    assert tokens[: len(prompt)] == prompt
    with torch.no_grad():
        oracle = adapters.oracle(model, adapter) if adapter else adapters.base_of(model)
        expected = oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return torch.tensor(
        [
            abs(value - float(expected[position, token]))
            for position, record in enumerate(records)
            for token, value in [(record.token_id, record.logprob), *record.top]
        ]
    )
