"""Sending tokens to experts, and mixing what comes back."""

import triton
import triton.language as tl

from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.triton.sums import sum_by_pairs

_RANGES = tl.constexpr(EXPERT_RANGES)


@triton.jit(do_not_specialize=["num_tokens"])
def pick_experts(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    num_tokens: int,
    num_experts: int,
    stride: int,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """Whatever the logits hold, NaN too, a token's ids are distinct and in range."""
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    experts = tl.arange(0, EXPERTS)[None, :]
    live = (tokens < num_tokens) & (experts < num_experts)
    x = tl.load(logits + tokens * stride + experts, live, float("-inf"))
    ranked, left = tl.where(x == x, x, float("-inf")), live
    for _ in tl.static_range(K):
        best = tl.max(tl.where(left, ranked, float("-inf")), 1)[:, None]
        left &= experts != tl.min(tl.where(left & (ranked == best), experts, EXPERTS), 1)[:, None]
    picked = live & ~left

    powers = tl.exp(x - tl.max(ranked, 1)[:, None])
    if NORMALIZE:
        powers = tl.where(picked, powers, 0.0)
    places = tokens * K + tl.cumsum(picked.to(tl.int32), 1) - 1
    tl.store(ids + places, experts, picked)
    tl.store(weights + places, powers / sum_by_pairs(powers)[:, None], picked)


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def group_pairs(
    ids: tl.tensor, pairs: tl.tensor, starts: tl.tensor, num_pairs: int, first_expert: int, TILE: tl.constexpr
) -> None:
    """Each program counts the pairs that go before its expert's, and then lists its own. None waits."""
    own, place = first_expert + tl.program_id(0), 0
    for start in range(0, num_pairs, TILE):
        at = start + tl.arange(0, TILE)
        experts = tl.load(ids + at, at < num_pairs, -1)
        place += tl.sum(((experts >= first_expert) & (experts < own)).to(tl.int32))
    if tl.program_id(0) == 0:
        tl.store(starts, 0)
    for start in range(0, num_pairs, TILE):
        at = start + tl.arange(0, TILE)
        mine = (tl.load(ids + at, at < num_pairs, -1) == own).to(tl.int32)
        tl.store(pairs + place + tl.cumsum(mine, 0) - 1, at, mine == 1)
        place += tl.sum(mine)
    tl.store(starts + tl.program_id(0) + 1, place)


@triton.jit(do_not_specialize=["num_rows", "first", "beyond"])
def mix(
    terms: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    width: int,
    num_experts: int,
    first: int,
    beyond: int,
    term_stride: int,
    out_stride: int,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With no weights, the terms are K whole subtrees, and `ids` has the first range of each."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :, None]
    live = (rows < num_rows) & (columns < width)
    leaves = tl.zeros((ROWS, COLUMNS, _RANGES), tl.float32)
    for index in tl.static_range(K):
        if weights is None:
            leaf = tl.load(ids + index) + tl.zeros(rows.shape, tl.int32)
            term = tl.load(terms + (index * num_rows + rows) * term_stride + columns, live & (leaf >= 0), 0.0)
        else:
            pairs = rows * K + index
            leaf = ((tl.load(ids + pairs, rows < num_rows, 0) + 1) * _RANGES - 1) // num_experts
            held = (rows < num_rows) & (first <= leaf) & (leaf < beyond)
            term = tl.load(terms + pairs * term_stride + columns, live & held, 0.0)
            term *= tl.load(weights + pairs, held, 0.0)
        leaves = tl.where(tl.arange(0, _RANGES)[None, None, :] == leaf, leaves + term, leaves)
    sums = sum_by_pairs(tl.reshape(leaves, (ROWS * COLUMNS, _RANGES)))
    tl.store(out + rows * out_stride + columns, tl.reshape(sums, (ROWS, COLUMNS, 1)), live)
