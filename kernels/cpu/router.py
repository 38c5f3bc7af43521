"""Sending tokens to experts, and mixing what comes back."""

import numpy as np

from seriatim.kernels.cpu.functions import exp, largest
from seriatim.kernels.cpu.jit import Array, int64, kernel, routine
from seriatim.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    at,
    keep_first,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    store_first,
)
from seriatim.kernels.expert_tree import EXPERT_RANGES


def scratch_floats(num_experts: int) -> int:
    return num_experts + EXPERT_RANGES * LANES


@routine
def _pick(logits: Array, ids: Array) -> None:
    """The best ids, ascending. Whatever the logits hold, NaN too, they are distinct and in range."""
    k = len(ids)
    for place in range(k):
        ids[place] = place
    worst = -1
    for expert in range(k, len(logits)):
        if worst < 0:
            worst = 0
            for place in range(1, k):
                worst = place if logits[ids[place]] <= logits[ids[worst]] else worst
        if logits[expert] > logits[ids[worst]]:
            for place in range(worst, k - 1):
                ids[place] = ids[place + 1]
            ids[k - 1] = expert
            worst = -1


@routine
def _weigh(logits: Array, ids: Array, normalize: bool, weights: Array, terms: Pointer) -> None:
    count = len(ids) if normalize else len(logits)
    for index in range(count):
        terms[index] = logits[ids[index] if normalize else index]
    peak = largest(terms, count)
    sums = splat(0.0)
    for index in range(0, count, LANES):
        powers = keep_first(exp(load(terms, index) - splat(peak)), count - index, 0.0)
        store(terms, index, powers)
        sums = sums + powers
    total = np.float32(lane_sum(sums))
    for place in range(len(ids)):
        weights[place] = terms[place if normalize else ids[place]] / total


@kernel
def route(
    logits: Array,
    normalize: bool,
    first_expert: int,
    ids: Array,
    weights: Array,
    pairs: Array,
    starts: Array,
    scratch: Array,
) -> None:
    held = len(starts) - 1
    k = ids.shape[1]
    for token in range(len(ids)):
        _pick(logits[token], ids[token])
        _weigh(logits[token], ids[token], normalize, weights[token], at(scratch, 0))

    # A counting sort. Each expert's count becomes its end, and falls to its start as it is filled from there.
    for expert in range(held + 1):
        starts[expert] = 0
    for pair in range(len(pairs)):
        expert = ids[pair // k, pair % k] - first_expert
        if 0 <= expert < held:
            starts[expert] += 1
    for expert in range(held):
        starts[expert + 1] += starts[expert]
    for pair in range(len(pairs) - 1, -1, -1):
        expert = ids[pair // k, pair % k] - first_expert
        if 0 <= expert < held:
            starts[expert] -= 1
            pairs[starts[expert]] = pair


@routine
def _tree_sum(leaves: Pointer) -> Vector:
    low = (load(leaves, 0) + load(leaves, LANES)) + (load(leaves, 2 * LANES) + load(leaves, 3 * LANES))
    high = (load(leaves, 4 * LANES) + load(leaves, 5 * LANES)) + (
        load(leaves, 6 * LANES) + load(leaves, 7 * LANES)
    )
    return low + high


@routine
def _add_up(
    terms: Pointer, stride: int, ranges: Array, weights: Array, width: int, out: Pointer, leaves: Pointer
) -> None:
    """Term i starts at i * stride and goes to the leaf ranges[i], unless that is negative."""
    for column in range(0, width, LANES):
        for leaf in range(EXPERT_RANGES):
            store(leaves, leaf * LANES, splat(0.0))
        for index in range(len(ranges)):
            leaf = int64(ranges[index])
            if leaf >= 0:
                term = load_first(terms, index * stride + column, width - column, 0.0) * splat(weights[index])
                store(leaves, leaf * LANES, load(leaves, leaf * LANES) + term)
        store_first(out, column, width - column, _tree_sum(leaves))


@kernel
def mix(
    outputs: Array,
    ids: Array,
    weights: Array,
    num_experts: int,
    first: int,
    beyond: int,
    out: Array,
    scratch: Array,
) -> None:
    tokens, k = ids.shape
    width = out.shape[1]
    ranges = scratch[EXPERT_RANGES * LANES :][:k].view(np.int32)
    for token in range(tokens):
        for place in range(k):
            leaf = ((ids[token, place] + 1) * EXPERT_RANGES - 1) // num_experts
            ranges[place] = leaf if first <= leaf < beyond else -1
        terms = at(outputs, token * k * width)
        sums = at(out, token * width)
        _add_up(terms, width, ranges, weights[token], width, sums, at(scratch, 0))


@kernel
def add_subtrees(parts: Array, first_ranges: Array, ones: Array, out: Array, scratch: Array) -> None:
    _add_up(at(parts, 0), out.size, first_ranges, ones, out.size, at(out, 0), at(scratch, 0))
