"""Log-softmax over the vocabulary, for one token and the best few."""

import numpy as np

from seriatim.kernels.cpu.functions import exp, largest, log
from seriatim.kernels.cpu.jit import Array, kernel, prange, routine
from seriatim.kernels.cpu.simd import LANES, any_at_least, at, lane_sum, load_first, splat

_TILE = 1024


@routine
def _log_sum_exp(logits: Array, peak: np.float32) -> np.float32:
    """log(sum(exp(logits - peak))), adding fixed tiles in id order."""
    size = len(logits)
    total = 0.0
    for start in range(0, size, _TILE):
        sums = splat(0.0)
        for i in range(start, min(start + _TILE, size), LANES):
            sums = sums + exp(load_first(logits, i, size - i, -np.inf) - splat(peak))
        total += lane_sum(sums)
    return np.float32(log(total) if total >= 1 else np.nan)


@routine
def _select_top(logits: Array, count: int, ids: Array, values: Array) -> None:
    """An insertion sort that skips each vector with nothing to add."""
    held = 0
    for start in range(0, len(logits), LANES):
        vector = load_first(logits, start, len(logits) - start, -np.inf)
        if held == count and not any_at_least(vector, values[count - 1]):
            continue
        for token in range(start, min(start + LANES, len(logits))):
            if held < count or logits[token] > values[count - 1]:
                held = min(held + 1, count)
                place = held - 1
                while place > 0 and values[place - 1] < logits[token]:
                    ids[place] = ids[place - 1]
                    values[place] = values[place - 1]
                    place -= 1
                ids[place] = token
                values[place] = logits[token]


@routine
def _score_row(logits: Array, token: int, count: int, ids: Array, values: Array) -> tuple[np.float32, int]:
    peak = largest(at(logits, 0), len(logits))
    log_total = _log_sum_exp(logits, peak)
    if count:
        _select_top(logits, count, ids, values)
    for i in range(count):
        values[i] = values[i] - peak - log_total
    own = logits[token]
    rank = 1
    for other in range(len(logits)):
        rank += (logits[other] > own) | ((logits[other] == own) & (other < token))
    return own - peak - log_total, rank


@kernel
def logprobs(
    logits: Array,
    tokens: Array,
    num_top: Array,
    chosen: Array,
    rank: Array,
    top_ids: Array,
    top_values: Array,
) -> None:
    for row in prange(len(logits)):
        if tokens[row] >= 0 and num_top[row] >= 0:
            scored = _score_row(logits[row], tokens[row], num_top[row], top_ids[row], top_values[row])
            chosen[row], rank[row] = scored
