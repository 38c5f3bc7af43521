"""Paged attention, with one code path for prefill and decode.

Keys are stored as [kv head, slot / 16, head_dim, 16] and values as [kv head, slot, padded head_dim].

The context is cut into splits of a fixed length, aligned to absolute position. Each is copied out of its
blocks into scratch, which is the only place where the block size matters. A query row takes a softmax
over each split that it can see, and merges them in order. No row ever adds a term for a later position,
not even a zero, so its bits cannot depend on the rows computed beside it.
"""

import numpy as np

from seriatim.kernels.cpu.functions import exp, largest
from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
from seriatim.kernels.cpu.simd import (
    LANES,
    Pointer,
    at,
    fma,
    keep_first,
    lane_max,
    lane_sum,
    load,
    prefetch,
    read,
    splat,
    store,
    store_first,
    take_ticket,
)
from seriatim.kernels.cpu.tile import TILE_COLUMNS, TILE_ROWS, multiply

SPLIT = 128
# Query rows (tokens times the heads of one KV head) that share one copy of a split.
_ITEM_ROWS = 96


def scratch_floats(group: int, head_dim: int) -> int:
    width, rows = head_dim + -head_dim % TILE_COLUMNS, max(_ITEM_ROWS, group)
    return 2 * SPLIT * width + TILE_ROWS * (SPLIT + width) + LANES + rows * (2 * width + 2)


@routine
def _stage_split(
    keys: Array, values: Array, table: Array, block_size: int, start: int, live: int, k: Pointer, v: Pointer
) -> None:
    """Widen one KV head's `live` positions from `start` into panels. Other key lanes become zero."""
    head_dim, width = keys.shape[1], values.shape[1]
    for j in range(0, live + -live % TILE_COLUMNS, LANES):
        panel = at(k, j * head_dim)
        if j < live and block_size % LANES == 0:
            slot = int64(table[(start + j) // block_size]) * block_size + (start + j) % block_size
            for d in range(head_dim):
                prefetch(values, slot * width + d * LANES)
                store(panel, d * LANES, keep_first(load(keys, slot * head_dim + d * LANES), live - j, 0.0))
        else:
            for d in range(head_dim):
                store(panel, d * LANES, splat(0.0))
    index, offset = start // block_size, start % block_size
    for j in range(live):
        slot = int64(table[index]) * block_size + offset
        for d in range(0, width, LANES):
            store(v, d * SPLIT + j * LANES, load(values, slot * width + d))
        if block_size % LANES:
            for d in range(head_dim):
                source = (slot // LANES * head_dim + d) * LANES + slot % LANES
                k[(j // LANES * head_dim + d) * LANES + j % LANES] = read(keys, source)
        offset += 1
        if offset == block_size:
            index, offset = index + 1, 0


@routine
def _softmax(scores: Pointer, count: int) -> tuple[np.float32, np.float32]:
    """Turn scores into exp(score - peak), and return the peak and their sum."""
    peak = largest(scores, count)
    total = splat(0.0)
    for j in range(0, count, LANES):
        weights = keep_first(exp(load(scores, j) - splat(peak)), count - j, 0.0)
        store(scores, j, weights)
        total = total + weights
    return peak, lane_sum(total)


@routine
def _merge(running: Pointer, stats: Pointer, part: Pointer, width: int, peak: float, total: float) -> None:
    """Fold one split into a row's running output, and into `stats`, its running peak and sum."""
    new_peak = max(stats[0], peak)
    old, new = exp(splat(stats[0] - new_peak)), exp(splat(peak - new_peak))
    for d in range(0, width, LANES):
        store(running, d, fma(load(part, d), new, load(running, d) * old))
    stats[0], stats[1] = new_peak, lane_max(fma(splat(total), new, splat(stats[1]) * old))


@routine
def _attend(
    queries: Pointer,
    out: Pointer,
    token_stride: int,
    num_tokens: int,
    position: int,
    group: int,
    keys: Array,
    values: Array,
    table: Array,
    block_size: int,
    scale: float,
    scratch: Array,
) -> None:
    """Consecutive tokens of one sequence, from `position`, for the `group` heads of one KV head."""
    head_dim, rows = keys.shape[1], num_tokens * group
    width = head_dim + -head_dim % TILE_COLUMNS
    k, v, scores = at(scratch, 0), at(scratch, SPLIT * width), at(scratch, 2 * SPLIT * width)
    part = at(scores, TILE_ROWS * SPLIT)
    q = at(part, TILE_ROWS * width + LANES)  # The gap holds the rows' peaks and sums for one split.
    running, stats = at(q, rows * width), at(q, 2 * rows * width)
    for row in range(rows):
        source = at(queries, row // group * token_stride + row % group * head_dim)
        for d in range(head_dim):
            q[row * width + d] = source[d] * np.float32(scale)
        for d in range(0, width, LANES):
            store(running, row * width + d, splat(0.0))
        stats[2 * row], stats[2 * row + 1] = -np.inf, 0.0

    for start in range(0, position + num_tokens, SPLIT):
        _stage_split(keys, values, table, block_size, start, min(SPLIT, position + num_tokens - start), k, v)
        reach = position + 1 - start  # How much of this split the first token sees.
        for first in range(max(0, 1 - reach) * group, rows, TILE_ROWS):
            count = min(TILE_ROWS, rows - first)
            shared = min(SPLIT, reach + first // group)
            for j in range(0, min(SPLIT, reach + (first + count - 1) // group), TILE_COLUMNS):
                a, b = at(q, first * width), at(k, j * head_dim)
                multiply(a, width, count, b, head_dim * LANES, head_dim, at(scores, j), SPLIT, False, b)
            _weigh_values(scores, v, part, running, stats, width, first, count, group, reach, shared)

    for row in range(rows):
        target = at(out, row // group * token_stride + row % group * head_dim)
        for d in range(0, head_dim, LANES):
            store_first(target, d, head_dim - d, load(running, row * width + d) / splat(stats[2 * row + 1]))


@routine
def _weigh_values(
    scores: Pointer,
    v: Pointer,
    part: Pointer,
    running: Pointer,
    stats: Pointer,
    width: int,
    first: int,
    count: int,
    group: int,
    reach: int,
    shared: int,
) -> None:
    """Finish one split for `count` rows from `first`, all of which see its first `shared` positions."""
    split_stats = at(part, TILE_ROWS * width)
    for r in range(count):
        seen = min(SPLIT, reach + (first + r) // group)
        split_stats[2 * r], split_stats[2 * r + 1] = _softmax(at(scores, r * SPLIT), seen)
    for d in range(0, width, TILE_COLUMNS):
        b = at(v, d * SPLIT)
        multiply(scores, SPLIT, count, b, SPLIT * LANES, shared, at(part, d), width, False, b)
    for r in range(count):
        row, sums = first + r, at(part, r * width)
        rest = min(SPLIT, reach + row // group) - shared
        if rest:
            for d in range(0, width, TILE_COLUMNS):
                a, b = at(scores, r * SPLIT + shared), at(v, d * SPLIT + shared * LANES)
                multiply(a, SPLIT, 1, b, SPLIT * LANES, rest, at(sums, d), width, True, b)
        peak, total = split_stats[2 * r], split_stats[2 * r + 1]
        _merge(at(running, row * width), at(stats, 2 * row), sums, width, peak, total)


@routine
def _run_items(
    queries: Array,
    keys: Array,
    values: Array,
    seats: Array,
    positions: Array,
    query_starts: Array,
    block_tables: Array,
    block_size: int,
    scale: float,
    out: Array,
    scratch: Array,
    tickets: Array,
) -> None:
    """Walk every work item, and do those whose number this thread draws."""
    kv_heads, _, head_dim, _ = keys.shape
    stride = queries.shape[1]
    group = stride // head_dim // kv_heads
    item_tokens = max(1, _ITEM_ROWS // group)
    item, mine = 0, take_ticket(tickets)
    for sequence in range(len(query_starts) - 1):
        # Later tokens cost more, so they go first and the threads finish together.
        for end in range(query_starts[sequence + 1], query_starts[sequence], -item_tokens):
            t = max(end - item_tokens, query_starts[sequence])
            for head in range(kv_heads):
                if item == mine:
                    offset = t * stride + head * group * head_dim
                    q, y, table = at(queries, offset), at(out, offset), block_tables[seats[t]]
                    position, k, v = int64(positions[t]), keys[head], values[head]
                    _attend(q, y, stride, end - t, position, group, k, v, table, block_size, scale, scratch)
                    mine = take_ticket(tickets)
                item += 1


@kernel
def attention(
    queries: Array,
    keys: Array,
    values: Array,
    seats: Array,
    positions: Array,
    starts: Array,
    tables: Array,
    block_size: int,
    scale: float,
    out: Array,
    scratch: Array,
    tickets: Array,
) -> None:
    tickets[0] = 0
    for thread in prange(len(scratch)):
        own = scratch[thread]
        _run_items(
            queries, keys, values, seats, positions, starts, tables, block_size, scale, out, own, tickets
        )
