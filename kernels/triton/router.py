"""Sending tokens to experts, and mixing what comes back."""

import triton
import triton.language as tl

from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.triton.dependent_launch import wait_for_inputs
from seriatim.kernels.triton.rowwise import add_and_normalize, own_tile
from seriatim.kernels.triton.sums import sum_by_pairs

_RANGES = tl.constexpr(EXPERT_RANGES)


@triton.jit
def _in_top_groups(
    ranked: tl.tensor, experts: tl.tensor, size: int, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Whether each expert's group is among those whose two best add up to the most."""
    groups = experts // size
    own = tl.zeros(ranked.shape, tl.float32)
    sums: tl.tensor = ()
    for group in tl.static_range(GROUPS):
        members = tl.where(groups == group, ranked, float("-inf"))
        best = tl.max(members, 1)[:, None]
        leader = tl.min(tl.where((groups == group) & (members == best), experts, ranked.shape[1]), 1)[:, None]
        sums += (best + tl.max(tl.where(experts == leader, float("-inf"), members), 1)[:, None],)
        own = tl.where(groups == group, sums[group], own)
    ahead = tl.zeros(ranked.shape, tl.int32)
    for group in tl.static_range(GROUPS):
        ahead += ((sums[group] > own) | ((sums[group] == own) & (group < groups))).to(tl.int32)
    return ahead < TOP_GROUPS


@triton.jit
def _pick(
    logits: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    num_tokens: int,
    num_experts: int,
    stride: int,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> tl.tensor:
    """Write this program's ids and weights. Returns which of [ROWS, EXPERTS] are picked, and as which pair.

    Whatever the logits hold, NaN too, a token's ids are distinct and in range.
    """
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    experts = tl.arange(0, EXPERTS)[None, :]
    live = (tokens < num_tokens) & (experts < num_experts)
    x = tl.load(logits + tokens * stride + experts, live, float("-inf"))
    if bias is None:
        ranked = x
    else:
        scores = 1.0 / (1.0 + tl.exp(-x))
        ranked = scores + tl.load(bias + experts, experts < num_experts, 0.0)
    ranked = tl.where(ranked == ranked, ranked, float("-inf"))
    if TOP_GROUPS < GROUPS:
        is_kept = _in_top_groups(ranked, experts, num_experts // GROUPS, GROUPS, TOP_GROUPS)
        ranked = tl.where(is_kept, ranked, float("-inf"))
    left = live
    for _ in tl.static_range(K):
        best = tl.max(tl.where(left, ranked, float("-inf")), 1)[:, None]
        left &= experts != tl.min(tl.where(left & (ranked == best), experts, EXPERTS), 1)[:, None]
    picked = live & ~left

    if bias is None:
        powers = tl.exp(x - tl.max(ranked, 1)[:, None])
        if NORMALIZE:
            powers = tl.where(picked, powers, 0.0)
        shares = powers / sum_by_pairs(powers)[:, None]
    elif NORMALIZE:
        shares = scores / (sum_by_pairs(tl.where(picked, scores, 0.0)) + 1e-20)[:, None]
    else:
        shares = scores
    if gains is not None:
        shares *= tl.load(gains + experts, experts < num_experts, 0.0)
    places = tokens * K + tl.cumsum(picked.to(tl.int32), 1) - 1
    tl.store(ids + places, experts, picked)
    tl.store(weights + places, shares, picked)
    return picked, places


@triton.jit(do_not_specialize=["num_tokens"])
def pick_experts(
    logits: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    num_tokens: int,
    num_experts: int,
    stride: int,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    _pick(
        logits,
        gains,
        bias,
        ids,
        weights,
        num_tokens,
        num_experts,
        stride,
        K,
        NORMALIZE,
        GROUPS,
        TOP_GROUPS,
        ROWS,
        EXPERTS,
    )


@triton.jit(do_not_specialize=["num_tokens", "first_expert", "num_held"])
def pick_and_group(
    logits: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    num_tokens: int,
    num_experts: int,
    stride: int,
    pairs: tl.tensor,
    starts: tl.tensor,
    first_expert: int,
    num_held: int,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`pick_experts` and `group_pairs` in one program, whose ROWS cover every token."""
    wait_for_inputs(PDL)
    picked, places = _pick(
        logits,
        gains,
        bias,
        ids,
        weights,
        num_tokens,
        num_experts,
        stride,
        K,
        NORMALIZE,
        GROUPS,
        TOP_GROUPS,
        ROWS,
        EXPERTS,
    )
    local = tl.arange(0, EXPERTS) - first_expert
    held = (local >= 0) & (local < num_held)
    own = (picked & held[None, :]).to(tl.int32)
    counts = tl.sum(own, 0)
    ends = tl.cumsum(counts, 0)
    tl.store(pairs + (ends - counts)[None, :] + tl.cumsum(own, 0) - 1, places, own == 1)
    tl.store(starts, 0)
    tl.store(starts + local + 1, ends, held)


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def group_pairs(
    ids: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    num_pairs: int,
    first_expert: int,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program counts the pairs that go before its expert's, and then lists its own. None waits."""
    wait_for_inputs(PDL)
    own = first_expert + tl.program_id(0)
    place = 0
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


@triton.jit
def _subtree(values: tl.tensor, leaves: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """The sum of SIZE ranges from FIRST. `values` is a tuple of terms, and `leaves` has each one's range."""
    if SIZE > 1:
        left = _subtree(values, leaves, FIRST, SIZE // 2)
        total = left + _subtree(values, leaves, FIRST + SIZE // 2, SIZE // 2)
    else:
        total = tl.zeros(values[0].shape, tl.float32)
        for index in tl.static_range(len(values)):
            total = tl.where(leaves[index] == FIRST, total + values[index], total)
    return total


@triton.jit
def _mixed(
    terms: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    num_rows: int,
    num_experts: int,
    first: int,
    beyond: int,
    term_stride: int,
    K: tl.constexpr,
) -> tl.tensor:
    """With no weights, the terms are K whole subtrees, and `ids` has the first range of each."""
    values: tl.tensor = ()
    leaves: tl.tensor = ()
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
        values += (term,)
        leaves += (leaf,)
    return _subtree(values, leaves, 0, _RANGES)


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
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    rows, columns, live = own_tile(num_rows, width, ROWS, COLUMNS)
    sums = _mixed(
        terms, ids, weights, rows, columns, live, num_rows, num_experts, first, beyond, term_stride, K
    )
    tl.store(out + rows * out_stride + columns, sums, live)


@triton.jit(do_not_specialize=["num_rows"])
def mix_and_norm(
    terms: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    eps: float,
    gain: float,
    num_rows: int,
    width: int,
    num_experts: int,
    term_stride: int,
    residual_stride: int,
    out_stride: int,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """COLUMNS covers the whole width. The mix is rounded, as if it had been stored."""
    wait_for_inputs(PDL)
    rows, columns, live = own_tile(num_rows, width, ROWS, COLUMNS)
    sums = _mixed(terms, ids, weights, rows, columns, live, num_rows, num_experts, 0, _RANGES, term_stride, K)
    added = tl.where(live, sums, 0.0).to(out.dtype.element_ty)
    residuals = residual + rows * residual_stride + columns
    add_and_normalize(residuals, added, gains, out + rows * out_stride + columns, live, width, eps, gain)
