"""Paged attention. A row of a tile is one query head of one token, so grouped heads share each load.

Every row does the same arithmetic: an online softmax over the tiles of each split, then the splits merged
in order. `prefill` does both in one program. `decode_splits` spreads a token's splits over the GPU, and
`decode_merge` joins them. A softmax state is (peak score, sum of weights, weighted sum of values).

A key of a latent cache is LEAD elements and then its value. Its one head is read by every group of query
heads.
"""

import math

import triton
import triton.language as tl

from seriatim.kernels.triton.dependent_launch import wait_for_inputs
from seriatim.kernels.triton.float8 import from_cache
from seriatim.kernels.triton.sums import sum_by_halves

KV_TILE = tl.constexpr(64)
SPLIT = tl.constexpr(512)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that an empty state merges without an inf - inf.


@triton.jit
def _empty(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tl.tensor:
    peak = tl.full((ROWS,), _NO_PEAK, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIMS), tl.float32)


@triton.jit
def _earliest(position: int, WINDOW: tl.constexpr) -> tl.tensor:
    """The first position that a token sees. A WINDOW of 0 is none."""
    return tl.maximum(position - WINDOW + 1, 0) if WINDOW else tl.zeros_like(position)


@triton.jit
def _look_up(table: tl.tensor, start: int, first: int, last: int, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """The block of each position in the tile from `start`. Those outside the view are not looked up."""
    offsets = tl.arange(0, KV_TILE)
    # Whole blocks, or a part of one, take one load each.
    if BLOCK_SIZE >= 16 and BLOCK_SIZE & (BLOCK_SIZE - 1) == 0:
        blocks = tl.zeros((KV_TILE,), tl.int32)
        for offset in tl.static_range(0, KV_TILE, BLOCK_SIZE):
            index = start // BLOCK_SIZE + offset // BLOCK_SIZE
            block = tl.load(table + index, (index >= first // BLOCK_SIZE) & (index <= last // BLOCK_SIZE), 0)
            blocks = tl.where(offsets >= offset, block, blocks)
    else:
        at = start + offsets
        blocks = tl.load(table + at // BLOCK_SIZE, (at >= first) & (at <= last), 0)
    return blocks


@triton.constexpr_function
def _lead_tile(lead: int) -> int:
    return max(16, 1 << max(lead - 1, 0).bit_length())


@triton.jit
def _load_queries(
    heads: tl.tensor, live: tl.tensor, HEAD_DIM: tl.constexpr, LEAD: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    """From [rows, 1] pointers: what meets the values' elements of a key, and what meets its leading ones."""
    dims = tl.arange(0, DIMS)[None, :]
    q = tl.load(heads + LEAD + dims, live & (dims < HEAD_DIM), 0.0)
    if LEAD > 0:
        leading = tl.arange(0, _lead_tile(LEAD))[None, :]
        q_lead = tl.load(heads + leading, live & (leading < LEAD), 0.0)
    else:
        q_lead = q
    return q, q_lead


@triton.jit
def _attend(
    q: tl.tensor,
    q_lead: tl.tensor,
    own: tl.tensor,
    split: int,
    oldest: int,
    last: int,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LEAD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """One split's state. Each row's view ends at its `own` position, from `oldest` to `last`."""
    peak, total, mixed = _empty(q.shape[0], q.shape[1])
    dims = tl.arange(0, q.shape[1])
    HEADS: tl.constexpr = 1 if LEAD > 0 else KV_HEADS
    first = _earliest(oldest, WINDOW)
    begin = tl.maximum(split * SPLIT, first // KV_TILE * KV_TILE)
    blocks = _look_up(table, begin, first, last, BLOCK_SIZE)
    for start in range(begin, tl.minimum(split * SPLIT + SPLIT, last + 1), KV_TILE):
        at = start + tl.arange(0, KV_TILE)
        held = at <= last
        if WINDOW:
            held &= at >= first
        within = (tl.arange(0, KV_TILE) if KV_TILE % BLOCK_SIZE == 0 else at) % BLOCK_SIZE
        rows = (blocks.to(tl.int64) * (HEADS * BLOCK_SIZE) + within)[:, None] * (LEAD + HEAD_DIM)
        slots = rows + LEAD + dims[None, :]
        live = held[:, None] & (dims < HEAD_DIM)[None, :]
        k = from_cache(tl.load(keys + slots, live, 0), q.dtype)
        v = k if LEAD > 0 else from_cache(tl.load(values + slots, live, 0), q.dtype)
        # A turn early, or Triton would pass the table through shared memory too.
        blocks = _look_up(table, start + KV_TILE, first, last, BLOCK_SIZE)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if LEAD > 0:
            leading = tl.arange(0, q_lead.shape[1])[None, :]
            k_lead = from_cache(tl.load(keys + rows + leading, held[:, None] & (leading < LEAD), 0), q.dtype)
            scores = tl.dot(q_lead, tl.trans(k_lead), scores, input_precision="ieee")
        if (start + KV_TILE - 1 > oldest) | (start < _earliest(last, WINDOW)):  # Some row sees only a part.
            seen = at[None, :] <= own[:, None]
            if WINDOW:
                seen &= at[None, :] > own[:, None] - WINDOW
            scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2((peak - new_peak) * scale)
        weights = tl.exp2((scores - new_peak[:, None]) * scale)
        peak = new_peak
        total = total * fade + sum_by_halves(weights)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return peak, total, mixed


@triton.jit
def _merge(earlier: tl.tensor, later: tl.tensor, scale: float) -> tl.tensor:
    peak = tl.maximum(earlier[0], later[0])
    a = tl.exp2((earlier[0] - peak) * scale)
    b = tl.exp2((later[0] - peak) * scale)
    return peak, earlier[1] * a + later[1] * b, earlier[2] * a[:, None] + later[2] * b[:, None]


@triton.jit
def _result(state: tl.tensor, sinks: tl.tensor, heads: tl.tensor, scale: float) -> tl.tensor:
    total = state[1]
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - state[0] * scale)
    return state[2] * tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total)[:, None]


@triton.jit
def _first_tile(
    query_starts: tl.tensor, sequence: int, num_decodes: int, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Each sequence gets one spare tile, so that where its tiles begin needs no running sum."""
    return (tl.load(query_starts + sequence) - num_decodes) * GROUP // ROWS + sequence - num_decodes


@triton.jit
def prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seq_indices: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    query_starts: tl.tensor,
    counts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    scale: float,
    query_stride: int,
    table_stride: int,
    out_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LEAD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid has as many tiles as any batch within the bounds could need."""
    wait_for_inputs(PDL)
    num_decodes = tl.load(counts)
    num_sequences = tl.load(counts + 1)
    # Late tokens have the most to read, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = program // KV_HEADS
    kv_head = program % KV_HEADS
    if tile >= _first_tile(query_starts, num_sequences, num_decodes, GROUP, ROWS):
        return
    sequence = num_decodes
    beyond = num_sequences
    while sequence + 1 < beyond:
        middle = (sequence + beyond) // 2
        reached = _first_tile(query_starts, middle, num_decodes, GROUP, ROWS) <= tile
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)
    first_row = (tile - _first_tile(query_starts, sequence, num_decodes, GROUP, ROWS)) * ROWS
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    if first_row >= count * GROUP:
        return

    rows = first_row + tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)
    tokens = (first_token + rows // GROUP).to(tl.int64)[:, None]
    heads = kv_head * GROUP + rows % GROUP
    columns = (heads * HEAD_DIM)[:, None] + dims[None, :]
    live = (rows < count * GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    firsts = queries + tokens * query_stride + (heads * (LEAD + HEAD_DIM))[:, None]
    q, q_lead = _load_queries(firsts, (rows < count * GROUP)[:, None], HEAD_DIM, LEAD, DIMS)
    origin = tl.load(positions + first_token)
    own = origin + rows // GROUP
    last = origin + tl.minimum((first_row + ROWS - 1) // GROUP, count - 1)
    table = block_tables + tl.load(seq_indices + first_token).to(tl.int64) * table_stride
    if LEAD == 0:
        keys += kv_head * BLOCK_SIZE * HEAD_DIM
        values += kv_head * BLOCK_SIZE * HEAD_DIM

    oldest = origin + first_row // GROUP
    whole = _empty(ROWS, DIMS)
    for index in range(_earliest(oldest, WINDOW) // SPLIT, last // SPLIT + 1):
        split = _attend(
            q,
            q_lead,
            own,
            index,
            oldest,
            last,
            table,
            keys,
            values,
            scale,
            KV_HEADS,
            HEAD_DIM,
            LEAD,
            BLOCK_SIZE,
            WINDOW,
        )
        whole = _merge(whole, split, scale)
    tl.store(out + tokens * out_stride + columns, _result(whole, sinks, heads, scale), live)


@triton.jit(do_not_specialize=["first_token", "max_tokens"])
def decode_splits(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seq_indices: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    counts: tl.tensor,
    sums: tl.tensor,
    mixes: tl.tensor,
    scale: float,
    first_token: int,
    max_tokens: int,
    max_splits: int,
    query_stride: int,
    table_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LEAD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the state of each split in view to `sums` and `mixes`: [tokens, heads, splits, 2 or DIMS].

    A KV head's programs are dealt out to the tokens that there are, and a token's share its splits.
    """
    wait_for_inputs(PDL)
    count = tl.minimum(tl.load(counts) - first_token, max_tokens)
    if count <= 0:
        return
    kv_head = tl.program_id(0)
    row = (tl.program_id(1) % count).to(tl.int64)
    lane = tl.program_id(1) // count
    lanes = tl.num_programs(1) // count
    token = first_token + row
    last = tl.load(positions + token)
    first = _earliest(last, WINDOW)
    if (lane >= lanes) | ((first // SPLIT + lane) * SPLIT > last):
        return

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)
    heads = kv_head * GROUP + rows
    own = last + tl.zeros((ROWS,), tl.int32)
    firsts = queries + token * query_stride + heads[:, None] * (LEAD + HEAD_DIM)
    q, q_lead = _load_queries(firsts, (rows < GROUP)[:, None], HEAD_DIM, LEAD, DIMS)
    table = block_tables + tl.load(seq_indices + token).to(tl.int64) * table_stride
    if LEAD == 0:
        keys += kv_head * BLOCK_SIZE * HEAD_DIM
        values += kv_head * BLOCK_SIZE * HEAD_DIM

    for index in range(first // SPLIT + lane, last // SPLIT + 1, lanes):
        split = _attend(
            q,
            q_lead,
            own,
            index,
            last,
            last,
            table,
            keys,
            values,
            scale,
            KV_HEADS,
            HEAD_DIM,
            LEAD,
            BLOCK_SIZE,
            WINDOW,
        )
        places = (row * KV_HEADS * GROUP + heads) * max_splits + index - first // SPLIT
        tl.store(sums + 2 * places, split[0], rows < GROUP)
        tl.store(sums + 2 * places + 1, split[1], rows < GROUP)
        tl.store(mixes + places[:, None] * DIMS + dims[None, :], split[2], (rows < GROUP)[:, None])


@triton.jit(do_not_specialize=["first_token"])
def decode_merge(
    sums: tl.tensor,
    mixes: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    scale: float,
    first_token: int,
    max_splits: int,
    out_stride: int,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    head = tl.program_id(0)
    token = (first_token + tl.program_id(1)).to(tl.int64)
    if token >= tl.load(counts):
        return
    dims = tl.arange(0, DIMS)[None, :]
    first = (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + head) * max_splits + tl.arange(0, 1)
    whole = _empty(1, DIMS)
    last = tl.load(positions + token)
    for index in tl.range(last // SPLIT + 1 - _earliest(last, WINDOW) // SPLIT, loop_unroll_factor=4):
        place = first + index
        mixed = tl.load(mixes + place[:, None] * DIMS + dims)
        whole = _merge(whole, (tl.load(sums + 2 * place), tl.load(sums + 2 * place + 1), mixed), scale)
    result = _result(whole, sinks, head + tl.arange(0, 1), scale)
    tl.store(out + token * out_stride + head * HEAD_DIM + dims, result, dims < HEAD_DIM)
