"""One row of sampling, written to be read."""

import math

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.interface import NO_TOKEN, SAMPLING_WINDOW, TOP_P_BITS, SamplingState

_WORD = 0xFFFFFFFF


def philox(key: tuple[int, int], counters: Tensor) -> Tensor:
    """Philox-4x32-10 of each row of [n, 4]."""
    a, b, c, d = counters.numpy().astype(np.uint64).T
    key0, key1 = key
    for _ in range(10):
        p = a * 0xD2511F53
        q = c * 0xCD9E8D57
        a = (q >> 32) ^ b ^ key0
        b = q & _WORD
        c = (p >> 32) ^ d ^ key1
        d = p & _WORD
        key0 = (key0 + 0x9E3779B9) & _WORD
        key1 = (key1 + 0xBB67AE85) & _WORD
    return torch.from_numpy(np.stack([a, b, c, d], axis=1).astype(np.int64))


def gumbel_noise(seed: int, choice: int, position: int, size: int) -> Tensor:
    counters = torch.tensor([[index, position, choice, 0] for index in range(math.ceil(size / 4))])
    words = philox((seed & _WORD, seed >> 32 & _WORD), counters).flatten()[:size]
    uniform = ((words >> 9).double() + 0.5) * 2.0**-23
    return (-torch.log(-torch.log(uniform))).float()


def adjust(logits: Tensor, seq_index: int, position: int, state: SamplingState) -> Tensor:
    scores = logits.clone()
    biases = int(state.num_biases[seq_index])
    scores[state.bias_ids[seq_index, :biases]] += state.bias_values[seq_index, :biases]

    history = state.history[seq_index, :position]
    used = torch.bincount(history, minlength=len(scores)) > 0
    uses = torch.bincount(history[int(state.prompt_len[seq_index]) :], minlength=len(scores))
    repetition = state.repetition_penalty[seq_index]
    scores = torch.where(used, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    return scores - state.frequency_penalty[seq_index] * uses - state.presence_penalty[seq_index] * (uses > 0)


def _live(scores: Tensor, seq_index: int, state: SamplingState) -> Tensor:
    scores = scores[: int(state.vocab_limit[seq_index])]
    return torch.where(scores.isnan(), -math.inf, scores)


def _candidates(live: Tensor, seq_index: int, state: SamplingState) -> Tensor:
    scaled = (live - live.max()) / state.temperature[seq_index]
    scaled[scaled < max(-SAMPLING_WINDOW, float(state.min_p[seq_index].log()))] = -math.inf
    if 0 < (top_k := int(state.top_k[seq_index])) < len(scaled):
        scaled[scaled < scaled.topk(top_k).values[-1]] = -math.inf
    if (top_p := float(state.top_p[seq_index])) < 1:
        ranked = scaled.sort(descending=True).values
        mass = (ranked.exp() * 2.0**TOP_P_BITS).long().cumsum(0)
        scaled[scaled < ranked[mass >= math.ceil(top_p * int(mass[-1]))][0]] = -math.inf
    return scaled


def pick(scores: Tensor, seq_index: int, position: int, state: SamplingState) -> int:
    live = _live(scores, seq_index, state)
    if not live.max().isfinite():
        return NO_TOKEN
    if state.temperature[seq_index] == 0:
        return int(live.argmax())
    noise = gumbel_noise(int(state.seed[seq_index]), int(state.choice[seq_index]), position, len(live))
    return int((_candidates(live, seq_index, state) + noise).argmax())


def drawn_from(scores: Tensor, seq_index: int, state: SamplingState) -> Tensor:
    live = _live(scores, seq_index, state)
    temperature = state.temperature[seq_index]
    if temperature > 0 and (
        state.min_p[seq_index] > 0 or state.top_k[seq_index] > 0 or state.top_p[seq_index] < 1
    ):
        scaled = _candidates(live, seq_index, state)
    else:
        scaled = (live - live.max()) / (temperature or 1)
    return torch.cat([scaled, torch.full((len(scores) - len(live),), -math.inf)])
