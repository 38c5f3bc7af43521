"""Paged attention, with one code path for prefill and decode.

Keys are stored as [kv head, slot / 16, head_dim, 16] and values as [kv head, slot, padded head_dim].

The context is cut into splits of a fixed length, aligned to absolute position. Each is copied out of its
blocks into scratch, which is the only place where the block size matters. A query row takes a softmax
over each split that it can see, and merges them in order. No row ever weighs a value that it cannot see,
not even by zero, so its bits cannot depend on the rows computed beside it.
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
    keys: Array,
    values: Array,
    table: Array,
    block_size: int,
    start: int,
    skip: int,
    live: int,
    k: Pointer,
    v: Pointer,
) -> None:
    """Widen one KV head's positions `skip` to `live` past `start` into panels. Later keys become zero."""
    head_dim, width = keys.shape[1], values.shape[1]
    for j in range(skip, live + -live % TILE_COLUMNS, LANES):
        panel = at(k, j * head_dim)
        if j < live and block_size % LANES == 0:
            slot = int64(table[(start + j) // block_size]) * block_size + (start + j) % block_size
            for d in range(head_dim):
                prefetch(values, slot * width + d * LANES)
                store(panel, d * LANES, keep_first(load(keys, slot * head_dim + d * LANES), live - j, 0.0))
        else:
            for d in range(head_dim):
                store(panel, d * LANES, splat(0.0))
    index, offset = (start + skip) // block_size, (start + skip) % block_size
    for j in range(skip, live):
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
    window: int,
    sinks: Array,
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

    for start in range(max(0, position + 1 - window) // SPLIT * SPLIT, position + num_tokens, SPLIT):
        reach = position + 1 - start  # Where in this split the first token's view ends.
        skip = max(0, reach - window) // TILE_COLUMNS * TILE_COLUMNS
        _stage_split(keys, values, table, block_size, start, skip, min(SPLIT, reach + num_tokens - 1), k, v)
        beyond = min(num_tokens, SPLIT + window - reach) * group  # Later rows' windows have left the split.
        for first in range(max(0, 1 - reach) * group, beyond, TILE_ROWS):
            count = min(TILE_ROWS, beyond - first)
            for j in range(skip, min(SPLIT, reach + (first + count - 1) // group), TILE_COLUMNS):
                a, b = at(q, first * width), at(k, j * head_dim)
                multiply(a, width, count, b, head_dim * LANES, head_dim, at(scores, j), SPLIT, False, b)
            _weigh_values(scores, v, part, running, stats, width, first, count, group, reach, window)

    for row in range(rows):
        target = at(out, row // group * token_stride + row % group * head_dim)
        total = splat(stats[2 * row + 1])
        if len(sinks):
            total = total + exp(splat(sinks[row % group] - stats[2 * row]))
        for d in range(0, head_dim, LANES):
            store_first(target, d, head_dim - d, load(running, row * width + d) / total)


@routine
def _view(reach: int, window: int) -> tuple[int, int]:
    """The part of a split that a row sees."""
    return max(0, reach - window), min(SPLIT, reach)


@routine
def _add_values(
    weights: Pointer, rows: int, v: Pointer, low: int, high: int, sums: Pointer, width: int
) -> None:
    """Carry on the rows' sums over positions `low` to `high` of the split."""
    for d in range(0, width if low < high else 0, TILE_COLUMNS):
        b = at(v, d * SPLIT + low * LANES)
        multiply(at(weights, low), SPLIT, rows, b, SPLIT * LANES, high - low, at(sums, d), width, True, b)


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
    window: int,
) -> None:
    """Finish one split for `count` rows from `first`. What all of them see, they weigh together."""
    split_stats = at(part, TILE_ROWS * width)
    shared_low = _view(reach + (first + count - 1) // group, window)[0]
    shared_high = max(shared_low, _view(reach + first // group, window)[1])
    for r in range(count):
        weights, sums = at(scores, r * SPLIT), at(part, r * width)
        low, high = _view(reach + (first + r) // group, window)
        for j in range(low):
            weights[j] = -np.inf
        split_stats[2 * r], split_stats[2 * r + 1] = _softmax(weights, high)
        for d in range(0, width, LANES):
            store(sums, d, splat(0.0))
        _add_values(weights, 1, v, low, min(shared_low, high), sums, width)
    _add_values(scores, count, v, shared_low, shared_high, part, width)
    for r in range(count):
        row, sums = first + r, at(part, r * width)
        _add_values(at(scores, r * SPLIT), 1, v, shared_high, min(SPLIT, reach + row // group), sums, width)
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
    window: int,
    sinks: Array,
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
                    _attend(
                        q,
                        y,
                        stride,
                        end - t,
                        position,
                        group,
                        k,
                        v,
                        table,
                        block_size,
                        scale,
                        window,
                        sinks[head * group :],
                        scratch,
                    )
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
    window: int,
    sinks: Array,
    out: Array,
    scratch: Array,
    tickets: Array,
) -> None:
    tickets[0] = 0
    for thread in prange(len(scratch)):
        _run_items(
            queries,
            keys,
            values,
            seats,
            positions,
            starts,
            tables,
            block_size,
            scale,
            window,
            sinks,
            out,
            scratch[thread],
            tickets,
        )
