"""Tokens' logprobs from hidden states, by the sampler's own kernels."""

from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor

from seriatim.kernels.interface import Kernels, Logprobs, SamplingState
from seriatim.workers.layers.embedding import OutputLayer
from seriatim.workers.train.autograd import fill
from seriatim.workers.train.kernels import TrainingKernels


def _plain_sampling(temperature: float, vocab_limit: int, device: torch.device) -> SamplingState:
    """One sequence, with a temperature and no cut-off."""
    floats = {"temperature": temperature, "top_p": 1.0, "min_p": 0.0}
    state = {field.name: torch.zeros(1, dtype=torch.int32) for field in fields(SamplingState)}
    state |= {name: torch.tensor([value]) for name, value in floats.items()}
    state |= {"seed": torch.zeros(1, dtype=torch.int64), "vocab_limit": torch.tensor([vocab_limit]).int()}
    return SamplingState(**{name: each.to(device) for name, each in state.items()})


def token_logprobs(
    traced: TrainingKernels,
    kernels: Kernels,
    head: OutputLayer,
    temperature: float | None,
    vocab_limit: int,
    hidden: Tensor,
    tokens: Tensor,
) -> Tensor:
    """The model's own, or with a `temperature` those that a server draws from, less the padding."""
    count = len(tokens)
    logits = hidden.new_empty(count, head.weight.out_features, dtype=torch.float32)
    traced.linear(hidden, head.weight, logits)
    if head.cap:
        traced.elementwise(head.cap, uncapped := logits, None, logits := torch.empty_like(uncapped))

    def run(out: Tensor) -> None:
        scores = logits
        zeros = torch.zeros_like(tokens)
        if temperature is not None:
            state = _plain_sampling(temperature, vocab_limit, kernels.device)
            kernels.sample(scores := logits.clone(), zeros, zeros, state, torch.empty_like(tokens), True)
        unused = (torch.empty_like(tokens), tokens.new_empty(count, 1), out.new_empty(count, 1))
        kernels.logprobs(scores, tokens, zeros, Logprobs(out, *unused))

    def backward(gradient: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
        scores = inputs[0]
        if temperature is not None:
            scores = scores / temperature
            scores[:, vocab_limit:] = -torch.inf
        weights = gradient[:, None] / (temperature or 1)
        return [scores.softmax(1).mul_(-weights).scatter_add_(1, tokens[:, None].long(), weights)]

    fill(out := logits.new_empty(count), run, backward, logits)
    return out
