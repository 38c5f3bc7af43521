"""Sending tokens to experts, and mixing what comes back."""

import numpy as np

from seriatim.kernels.cpu.functions import exp, largest, sigmoid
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
    return 3 * num_experts + EXPERT_RANGES * LANES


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


@routine
def _keep_top_groups(ranked: Array, num_groups: int, top_groups: int, sums: Array) -> None:
    size = len(ranked) // num_groups
    for group in range(num_groups):
        best = second = np.float32(-np.inf)
        for value in ranked[group * size : (group + 1) * size]:
            second = max(second, min(best, value))
            best = max(best, value)
        sums[group] = best + second
    for group in range(num_groups):
        ahead = 0
        for other in range(num_groups):
            ahead += sums[other] > sums[group] or (sums[other] == sums[group] and other < group)
        for expert in range(group * size, (group + 1) * size if ahead >= top_groups else 0):
            ranked[expert] = -np.inf


@routine
def _pick_by_sigmoid(
    logits: Array,
    bias: Array,
    num_groups: int,
    top_groups: int,
    normalize: bool,
    ids: Array,
    weights: Array,
    scratch: Array,
) -> None:
    count = len(logits)
    scores = scratch[:count]
    ranked = scratch[count : 2 * count]
    for first in range(0, count, LANES):
        own = sigmoid(load_first(logits, first, count - first, 0.0))
        store_first(scores, first, count - first, own)
        store_first(ranked, first, count - first, own + load_first(bias, first, count - first, 0.0))
    if top_groups < num_groups:
        _keep_top_groups(ranked, num_groups, top_groups, scratch[2 * count :])
    _pick(ranked, ids)
    total = np.float32(1e-20)
    for place in range(len(ids)):
        total += scores[ids[place]]
    for place in range(len(ids)):
        weights[place] = scores[ids[place]] / total if normalize else scores[ids[place]]


@routine
def group_pairs(ids: Array, first: int, pairs: Array, starts: Array) -> None:
    """A counting sort.

    Each group's count becomes its end, and falls to its start as it is filled from there.
    """
    held = len(starts) - 1
    k = ids.shape[1]
    for group in range(held + 1):
        starts[group] = 0
    for pair in range(len(pairs)):
        group = ids[pair // k, pair % k] - first
        if 0 <= group < held:
            starts[group] += 1
    for group in range(held):
        starts[group + 1] += starts[group]
    for pair in range(len(pairs) - 1, -1, -1):
        group = ids[pair // k, pair % k] - first
        if 0 <= group < held:
            starts[group] -= 1
            pairs[starts[group]] = pair


@kernel
def route(
    logits: Array,
    normalize: bool,
    gains: Array,
    bias: Array,
    num_groups: int,
    top_groups: int,
    first_expert: int,
    ids: Array,
    weights: Array,
    pairs: Array,
    starts: Array,
    scratch: Array,
) -> None:
    for token in range(len(ids)):
        own = ids[token]
        if len(bias):
            _pick_by_sigmoid(
                logits[token], bias, num_groups, top_groups, normalize, own, weights[token], scratch
            )
        else:
            _pick(logits[token], own)
            _weigh(logits[token], own, normalize, weights[token], at(scratch, 0))
        for place in range(len(own) if len(gains) else 0):
            weights[token, place] *= gains[own[place]]
    group_pairs(ids, first_expert, pairs, starts)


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
