"""Calling a back end's sampler on rows of scores."""

import math

import torch

from seriatim.kernels.interface import SamplingState
from tests.support.bits import assert_same_bits

SETTINGS = [
    {},
    {"temperature": 0.3},
    {"temperature": 5.0},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.02},
]


def make_state(rows, vocab, **given):
    values = {"prompt_len": 0, "vocab_limit": vocab, "choice": 0, "top_k": 0, "num_biases": 0, "seed": 0}
    values |= {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
    values |= {"frequency_penalty": 0.0, "presence_penalty": 0.0}
    values |= {"history": [[0]], "bias_ids": [[0]], "bias_values": [[0.0]], **given}
    tensors = {}
    for name, value in values.items():
        tensor = torch.as_tensor(value)
        tensor = tensor if tensor.is_floating_point() or name == "seed" else tensor.int()
        tensors[name] = tensor.expand(rows, *tensor.shape[1:]).contiguous()
    return SamplingState(**tensors)


def pick(kernels, scores, positions=0, rewrite=False, **given):
    rows, vocab = scores.shape
    scores = scores if all(scores.stride()) else scores.contiguous()  # An expanded row is made real.
    out = torch.empty(rows, dtype=torch.int32)
    positions = torch.as_tensor(positions).int().expand(rows).contiguous()
    kernels.sample(
        scores, torch.arange(rows).int(), positions, make_state(rows, vocab, **given), out, rewrite
    )
    return out


def check_rewriting(kernels, reference, settings):
    """The scores that were drawn from are the reference's to the bit, and the picks stay as they were."""
    scores = 4 * torch.randn(4, 701)
    scores[0] = scores[0].round()
    scores[1, :300] = -math.inf
    scores[2, 4] = math.nan
    ours = scores.clone()
    theirs = scores.clone()
    given = {"vocab_limit": 690, **settings}
    picks = pick(kernels, ours, rewrite=True, **given)
    pick(reference, theirs, rewrite=True, **given)
    assert picks.tolist() == pick(kernels, scores, **given).tolist()
    assert_same_bits(ours, theirs)
