"""What `LLM` gives back, under vLLM's names."""

import math
from dataclasses import dataclass
from typing import Any

from seriatim.cluster.offline.params import LoRARequest
from seriatim.cluster.protocol.json_text import Json


@dataclass(slots=True)
class Logprob:
    """A token's logprob at one position, and its rank there, from 1."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None
    reasoning: str | None = None  # What came before a structured answer, which alone is the `text`.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """All that one prompt gave. With its `seed`, any server of that `system_fingerprint` gives it again."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: None = None
    lora_request: LoRARequest | None = None
    num_cached_tokens: int | None = None
    seed: int | None = None
    system_fingerprint: str | None = None


def request_output(request_id: str, reply: Json, lora: LoRARequest | None) -> RequestOutput:
    """From the reply of the `offline` endpoint."""
    scores = reply["prompt_logprobs"]
    return RequestOutput(
        request_id,
        reply["prompt"],
        reply["prompt_token_ids"],
        scores and [position and _logprobs(position) for position in scores],
        [_completion(index, choice, lora) for index, choice in enumerate(reply["outputs"])],
        lora_request=lora,
        num_cached_tokens=reply["num_cached_tokens"],
        seed=reply["seed"],
        system_fingerprint=reply["system_fingerprint"],
    )


def _completion(index: int, choice: Json, lora: LoRARequest | None) -> CompletionOutput:
    output = CompletionOutput(index, cumulative_logprob=None, lora_request=lora, **choice)
    if choice["logprobs"] is not None:
        output.logprobs = list(map(_logprobs, choice["logprobs"]))
        own = (each[token].logprob for each, token in zip(output.logprobs, output.token_ids, strict=True))
        output.cumulative_logprob = math.fsum(own)
    return output


def _logprobs(position: dict[int, Any]) -> dict[int, Logprob]:
    return {token: Logprob(*values) for token, values in position.items()}
