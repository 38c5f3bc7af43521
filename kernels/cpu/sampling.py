"""From logits to a token: biases, penalties, masks, cut-offs and the Gumbel maximum."""

import numpy as np

from seriatim.kernels.cpu.functions import exp, largest, log
from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
from seriatim.kernels.cpu.simd import LANES, any_at_least, at, load_first, splat, store_first
from seriatim.kernels.interface import NO_TOKEN, SAMPLING_WINDOW, TOP_P_BITS

_RADIX_BITS = 11
_WORD = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


def scratch_floats(vocab_size: int) -> int:
    return 3 * vocab_size


@routine
def _penalise(
    scores: Array,
    history: Array,
    prompt_len: int,
    repetition: float,
    frequency: float,
    presence: float,
    seen: Array,
) -> None:
    """`seen` counts 2 for each use in the output, and has its lowest bit set by any use."""
    for token in history:
        seen[token] = 0
    for position, token in enumerate(history):
        seen[token] = (seen[token] | 1) + (2 if position >= prompt_len else 0)
    for token in history:
        if seen[token]:
            score = scores[token] / repetition if scores[token] > 0 else scores[token] * repetition
            if seen[token] > 1:
                score = score - frequency * np.float32(seen[token] // 2) - presence
            scores[token] = score
            seen[token] = 0


@kernel
def adjust_logits(
    logits: Array,
    seq_indices: Array,
    positions: Array,
    history: Array,
    prompt_len: Array,
    repetition: Array,
    frequency: Array,
    presence: Array,
    num_biases: Array,
    bias_ids: Array,
    bias_values: Array,
    out: Array,
    scratch: Array,
) -> None:
    for thread in prange(len(scratch)):
        for row in range(int64(thread), len(logits), len(scratch)):
            s = seq_indices[row]
            scores = out[row]
            for token in range(len(scores)):
                scores[token] = logits[row, token]
            for i in range(num_biases[s]):
                scores[bias_ids[s, i]] += bias_values[s, i]
            if repetition[s] != 1 or frequency[s] != 0 or presence[s] != 0:
                tokens = history[s, : positions[row]]
                _penalise(
                    scores, tokens, prompt_len[s], repetition[s], frequency[s], presence[s], scratch[thread]
                )


@kernel
def apply_mask(
    scores: Array, score_stride: int, width: int, rows: Array, masks: Array, mask_stride: int, vocab_size: int
) -> None:
    """`scores` and `masks` are flat, with their rows so many elements apart."""
    for i in prange(len(rows)):
        own = scores[rows[i] * score_stride :][:width]
        words = masks[int64(i) * mask_stride :]
        for word in range(-(-vocab_size // 32)):
            bits = words[word]
            part = own[32 * word : min(32 * word + 32, vocab_size)]
            if bits != -1:
                for bit in range(len(part)):
                    part[bit] = part[bit] if bits >> bit & 1 else -np.inf
        for token in range(vocab_size, width):
            own[token] = -np.inf


@routine
def _philox(seed: int, index: int, position: int, choice: int) -> tuple[np.uint64, ...]:
    key0 = np.uint64(seed) & _WORD
    key1 = np.uint64(seed) >> _HALF
    a = np.uint64(index)
    b = np.uint64(position)
    c = np.uint64(choice)
    d = np.uint64(0)
    for _ in range(10):
        p = a * np.uint64(0xD2511F53)
        q = c * np.uint64(0xCD9E8D57)
        a = (q >> _HALF) ^ b ^ key0
        b = q & _WORD
        c = (p >> _HALF) ^ d ^ key1
        d = p & _WORD
        key0 = (key0 + np.uint64(0x9E3779B9)) & _WORD
        key1 = (key1 + np.uint64(0xBB67AE85)) & _WORD
    return a, b, c, d


@routine
def _keep_best(ids: Array, gaps: Array, weights: Array, count: int, target: int) -> int:
    """Keep the smallest gaps until their weights reach `target`, and any tied with the last.

    A radix select: gaps are not negative, so their bits order as they do. No weights means 1 each.
    """
    bits = gaps.view(np.int32)
    bound = 0
    for shift in range(2 * _RADIX_BITS, -1, -_RADIX_BITS):
        totals = np.zeros(1 << _RADIX_BITS, np.int64)
        for i in range(count):
            if bits[i] >> (shift + _RADIX_BITS) == bound:
                totals[bits[i] >> shift & len(totals) - 1] += int64(weights[i]) if len(weights) else 1
        digit = 0
        while totals[digit] < target:
            target -= totals[digit]
            digit += 1
        bound = bound << _RADIX_BITS | digit
    kept = 0
    for i in range(count):
        ids[kept] = ids[i]
        gaps[kept] = gaps[i]
        kept += bits[kept] <= bound
    return kept


@routine
def _keep_top_p(ids: Array, gaps: Array, weights: Array, count: int, top_p: float) -> int:
    for i in range(0, count, LANES):
        scaled = exp(splat(0.0) - load_first(gaps, i, count - i, 0.0)) * splat(2.0**TOP_P_BITS)
        store_first(weights, i, count - i, scaled)
    total = int64(0)
    for i in range(count):
        total += int64(weights[i])
    return _keep_best(ids, gaps, weights, count, max(1, int(np.ceil(np.float64(top_p) * total))))


@routine
def _gumbel_max(ids: Array, gaps: Array, count: int, seed: int, position: int, choice: int) -> int:
    best = np.float32(-np.inf)
    best_id = NO_TOKEN
    index = 0
    words = _philox(seed, 0, position, choice)
    for i in range(count):
        if ids[i] >> 2 != index:
            index = int64(ids[i] >> 2)
            words = _philox(seed, index, position, choice)
        u = (np.float64(words[ids[i] & 3] >> np.uint64(9)) + 0.5) * 2.0**-23
        # Noise is below -log(1 - u). That settles almost every token without the two logarithms.
        lead = np.float64(best) + gaps[i]
        if (lead > 3 and u < 0.95) or (lead > 7 and u < 0.999):
            continue
        score = np.float32(-log(-log(u))) - gaps[i]
        if score > best:
            best = score
            best_id = ids[i]
    return best_id


@routine
def _sample_row(
    scores: Array,
    temperature: float,
    min_p: float,
    top_k: int,
    top_p: float,
    seed: int,
    position: int,
    choice: int,
    scratch: Array,
) -> tuple[int, int]:
    """The pick, and how many candidates it had. Their gaps are left in the second third of `scratch`."""
    size = len(scores)
    peak = largest(at(scores, 0), size)
    if not np.isfinite(peak):
        return NO_TOKEN, 0
    if temperature == 0:
        token = 0
        while not any_at_least(load_first(scores, token, size - token, -np.inf), peak):
            token += LANES
        while scores[token] != peak:
            token += 1
        return token, 0

    # A candidate's gap is how far its scaled logit lies below the best.
    ids = scratch[:size].view(np.int32)
    gaps = scratch[size : 2 * size]
    weights = scratch[2 * size :]
    window = np.float32(min(SAMPLING_WINDOW, -log(np.float64(min_p))) if min_p > 0 else SAMPLING_WINDOW)
    for i in range(0, size, LANES):
        store_first(
            weights, i, size - i, (splat(peak) - load_first(scores, i, size - i, 0.0)) / splat(temperature)
        )
    count = 0
    for token in range(size):
        ids[count] = token
        gaps[count] = abs(weights[token])  # abs turns a -0.0 into the 0.0 that sorts first.
        count += weights[token] <= window
    if 0 < top_k < count:
        count = _keep_best(ids, gaps, weights[:0], count, int64(top_k))
    if top_p < 1:
        count = _keep_top_p(ids, gaps, weights, count, top_p)
    return _gumbel_max(ids, gaps, count, seed, position, choice), count


@routine
def _rewrite_row(scores: Array, size: int, temperature: float, kept_gaps: Array) -> None:
    """With no gaps given, nothing is cut off."""
    peak = largest(at(scores, 0), size)
    heat = np.float32(temperature if temperature > 0 else 1)
    cutoff = np.float32(0 if len(kept_gaps) else np.inf)
    for gap in kept_gaps:
        cutoff = max(cutoff, gap)
    for token in range(size):
        scaled = (scores[token] - peak) / heat
        scores[token] = scaled if scaled >= -cutoff else -np.inf
    for token in range(size, len(scores)):
        scores[token] = -np.inf


@kernel
def sample(
    rewrite: bool,
    scores: Array,
    seq_indices: Array,
    positions: Array,
    vocab_limit: Array,
    temperature: Array,
    min_p: Array,
    top_k: Array,
    top_p: Array,
    seed: Array,
    choice: Array,
    out: Array,
    scratch: Array,
) -> None:
    for thread in prange(len(scratch)):
        for row in range(int64(thread), len(scores), len(scratch)):
            s = seq_indices[row]
            own = scratch[thread]
            live = scores[row, : vocab_limit[s]]
            out[row], count = _sample_row(
                live, temperature[s], min_p[s], top_k[s], top_p[s], seed[s], positions[row], choice[s], own
            )
            if rewrite and out[row] != NO_TOKEN:
                cuts = min_p[s] > 0 or top_k[s] > 0 or top_p[s] < 1
                _rewrite_row(scores[row], len(live), temperature[s], own[len(live) :][: count * cuts])
