"""Paged attention, with one code path for prefill and decode.

Keys are stored as [kv head, slot / 16, head_dim, 16] and values as [kv head, slot, padded head_dim].
A latent cache has no values: each is the end of its key.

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
    lane_sum,
    load,
    load_first,
    load_strided,
    prefetch,
    read,
    splat,
    store,
    store_first,
    take_ticket,
    where_less,
)
from seriatim.kernels.cpu.tile import ROW_STRIDE, TILE_COLUMNS, TILE_ROWS, multiply

SPLIT = 128
# Query rows (tokens times the heads of one KV head) that share one copy of a split.
_ITEM_ROWS = 96
# A row of scratch has its scores in a split, and then its query.
MAX_HEAD_DIM = ROW_STRIDE - SPLIT - LANES


def scratch_floats(group: int, head_dim: int) -> int:
    width = head_dim + -head_dim % TILE_COLUMNS
    rows = max(_ITEM_ROWS, group) + 2 * LANES
    return 2 * SPLIT * width + rows * (ROW_STRIDE + 2 * width + 4)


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
    head_dim = keys.shape[1]
    width = values.shape[1]
    index = (start + skip) // block_size
    offset = (start + skip) % block_size
    is_aligned = block_size % LANES == 0
    for j in range(skip, live + -live % TILE_COLUMNS, LANES):
        panel = at(k, j * head_dim)
        if j < live and is_aligned:
            slot = int64(table[index]) * block_size + offset
            index, offset = (index + 1, 0) if offset + LANES == block_size else (index, offset + LANES)
            later = int64(table[index]) * block_size + offset if j + LANES < live else slot
            for d in range(0, head_dim * LANES, LANES):
                prefetch(keys, later * head_dim + d)
                prefetch(values, later * width + d)
                store(panel, d, keep_first(load(keys, slot * head_dim + d), live - j, 0.0))
            for i in range(min(LANES, live - j) if values.size else 0):
                for d in range(0, width, LANES):
                    store(v, d * SPLIT + (j + i) * LANES, load(values, (slot + i) * width + d))
        else:
            for d in range(head_dim):
                store(panel, d * LANES, splat(0.0))
    for j in range(live if is_aligned else skip, live):
        slot = int64(table[index]) * block_size + offset
        for d in range(0, width if values.size else 0, LANES):
            store(v, d * SPLIT + j * LANES, load(values, slot * width + d))
        for d in range(head_dim):
            source = (slot // LANES * head_dim + d) * LANES + slot % LANES
            k[(j // LANES * head_dim + d) * LANES + j % LANES] = read(keys, source)
        index, offset = (index + 1, 0) if offset + 1 == block_size else (index, offset + 1)
    for j in range(live if values.size else skip, live):
        key = at(k, (j // LANES * head_dim + head_dim - width) * LANES + j % LANES)
        for d in range(0, width, LANES):
            store(v, d * SPLIT + j * LANES, load_strided(key, d * LANES, LANES, width - d))


@routine
def _softmax(scores: Pointer, rows: int, low: int, high: int, peaks: Pointer, totals: Pointer) -> None:
    """Turn each row's scores into exp(score - peak), and note the peak and their sum."""
    for row in range(rows):
        own = at(scores, row * ROW_STRIDE)
        for j in range(low):
            own[j] = -np.inf
        peaks[row] = largest(own, high)
    for row in range(rows):
        own = at(scores, row * ROW_STRIDE)
        peak = splat(peaks[row])
        total = splat(0.0)
        for j in range(0, high, LANES):
            weights = keep_first(exp(load(own, j) - peak), high - j, 0.0)
            store(own, j, weights)
            total = total + weights
        totals[row] = lane_sum(total)


@routine
def _merge(running: Pointer, part: Pointer, width: int, stats: Pointer, stride: int, rows: int) -> None:
    """Fold one split into the rows' running outputs. `stats` has their peaks and sums: running, then new."""
    peaks = stats
    totals = at(stats, stride)
    new_peaks = at(stats, 2 * stride)
    new_totals = at(stats, 3 * stride)
    for row in range(0, rows, LANES):
        before = load(peaks, row)
        peak = load_first(new_peaks, row, rows - row, 0.0)
        after = where_less(before, peak, peak, before)
        old = exp(before - after)
        new = exp(peak - after)
        store_first(peaks, row, rows - row, after)
        store_first(totals, row, rows - row, fma(load(new_totals, row), new, load(totals, row) * old))
        store(new_peaks, row, old)
        store(new_totals, row, new)
    for row in range(rows):
        old = splat(new_peaks[row])
        new = splat(new_totals[row])
        for d in range(row * width, (row + 1) * width, LANES):
            store(running, d, fma(load(part, d), new, load(running, d) * old))


@routine
def _weigh_values(
    weights: Pointer, v: Pointer, sums: Pointer, width: int, tokens: int, group: int, reach: int, window: int
) -> None:
    """A split's sums for consecutive tokens, the first of which sees up to `reach`.

    What a run of tokens all see, they weigh together. Before and after that, each goes its own way.
    """
    is_whole = reach >= SPLIT and reach + tokens - 1 <= window
    run = tokens if is_whole else max(1, TILE_ROWS // group)
    for first in range(0, tokens, run):
        count = min(run, tokens - first)
        shared_low = max(0, reach + first + count - 1 - window)
        shared_high = max(shared_low, min(SPLIT, reach + first))
        for turn in range(count if is_whole else 0, count + 1 if is_whole else 2 * count + 1):
            token = first
            rows = count * group
            low = shared_low
            high = shared_high
            if turn < count:
                token = first + turn
                rows = group
                low = max(0, reach + token - window)
                high = min(shared_low, SPLIT, reach + token)
            elif turn > count:
                token = first + turn - count - 1
                rows = group
                low = shared_high
                high = min(SPLIT, reach + token)
            carries_on = turn >= count and not is_whole
            a = at(weights, token * group * ROW_STRIDE + low)
            c = at(sums, token * group * width)
            for d in range(0, width if low < high or not carries_on else 0, TILE_COLUMNS):
                b = at(v, d * SPLIT + low * LANES)
                multiply(a, rows, b, SPLIT * LANES, high - low, at(c, d), width, carries_on, None)


@routine
def _attend(
    queries: Pointer,
    out: Pointer,
    token_stride: int,
    out_stride: int,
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
    head_dim = keys.shape[1]
    rows = num_tokens * group
    value_dim = head_dim if values.size else values.shape[1]
    width = value_dim + -value_dim % TILE_COLUMNS
    stride = rows + LANES
    k = at(scratch, 0)
    v = at(scratch, SPLIT * (head_dim + -head_dim % TILE_COLUMNS))
    scores = at(v, SPLIT * width)
    q = at(scores, SPLIT)
    part = at(scores, rows * ROW_STRIDE)
    running = at(part, rows * width)
    stats = at(part, 2 * rows * width)
    for token in range(num_tokens):
        for head in range(group):
            source = at(queries, token * token_stride + head * head_dim)
            row = token * group + head
            for d in range(0, head_dim, LANES):
                store(q, row * ROW_STRIDE + d, load_first(source, d, head_dim - d, 0.0) * splat(scale))
            for d in range(0, width, LANES):
                store(running, row * width + d, splat(0.0))
            stats[row] = -np.inf
            stats[stride + row] = 0.0

    for start in range(max(0, position + 1 - window) // SPLIT * SPLIT, position + num_tokens, SPLIT):
        reach = position + 1 - start  # Where in this split the first token's view ends.
        skip = max(0, reach - window) // TILE_COLUMNS * TILE_COLUMNS
        live = min(SPLIT, reach + num_tokens - 1)
        _stage_split(keys, values, table, block_size, start, skip, live, k, v)
        # Earlier tokens have not reached the split, and later ones' windows have left it.
        first = max(0, 1 - reach)
        beyond = min(num_tokens, SPLIT + window - reach)
        for j in range(skip, live, TILE_COLUMNS):
            row = max(first, j + 1 - reach) * group
            a = at(q, row * ROW_STRIDE)
            b = at(k, j * head_dim)
            c = at(scores, row * ROW_STRIDE + j)
            multiply(a, beyond * group - row, b, head_dim * LANES, head_dim, c, ROW_STRIDE, False, None)
        for token in range(first, beyond):
            row = token * group
            low = max(0, reach + token - window)
            high = min(SPLIT, reach + token)
            peaks = at(stats, 2 * stride + row)
            totals = at(stats, 3 * stride + row)
            _softmax(at(scores, row * ROW_STRIDE), group, low, high, peaks, totals)
        row = first * group
        tokens = beyond - first
        _weigh_values(at(scores, row * ROW_STRIDE), v, part, width, tokens, group, reach + first, window)
        _merge(at(running, row * width), part, width, at(stats, row), stride, tokens * group)

    for token in range(num_tokens):
        for head in range(group):
            target = at(out, token * out_stride + head * value_dim)
            row = token * group + head
            total = splat(stats[stride + row])
            if len(sinks):
                total = total + exp(splat(sinks[head] - stats[row]))
            for d in range(0, value_dim, LANES):
                store_first(target, d, value_dim - d, load(running, row * width + d) / total)


@routine
def _run_items(
    queries: Array,
    keys: Array,
    values: Array,
    seq_indices: Array,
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
    item = 0
    mine = take_ticket(tickets)
    for sequence in range(len(query_starts) - 1):
        # Later tokens cost more, so they go first and the threads finish together.
        for end in range(query_starts[sequence + 1], query_starts[sequence], -item_tokens):
            t = max(end - item_tokens, query_starts[sequence])
            for head in range(kv_heads):
                if item == mine:
                    offset = t * stride + head * group * head_dim
                    q = at(queries, offset)
                    y = at(out, t * out.shape[1] + head * (out.shape[1] // kv_heads))
                    table = block_tables[seq_indices[t]]
                    position = int64(positions[t])
                    k = keys[head]
                    v = values[head]
                    _attend(
                        q,
                        y,
                        stride,
                        out.shape[1],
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
    seq_indices: Array,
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
            seq_indices,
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
