"""Kernels in which each token stands alone: embedding, norm, rope and the gated activation."""

import triton
import triton.language as tl

from seriatim.kernels.triton.activation import silu_mul
from seriatim.kernels.triton.dependent_launch import wait_for_inputs
from seriatim.kernels.triton.float8 import to_cache
from seriatim.kernels.triton.sums import sum_by_pairs


@triton.jit
def own_tile(num_rows: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """This program's [ROWS, 1] rows and [1, COLUMNS] columns, and which pairs of them exist."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return rows, columns, (rows < num_rows) & (columns < width)


@triton.jit
def inverse_rms(squares: tl.tensor, width: int, eps: float) -> tl.tensor:
    return tl.rsqrt(sum_by_pairs(squares) / width + eps)[:, None]


@triton.jit(do_not_specialize=["num_rows"])
def embed(
    tokens: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    width: int,
    first_id: int,
    num_ids: int,
    out_stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    rows, columns, live = own_tile(num_rows, width, ROWS, COLUMNS)
    ids = tl.load(tokens + rows, rows < num_rows, 0).to(tl.int64) - first_id
    vectors = tl.load(table + ids * width + columns, live & (ids >= 0) & (ids < num_ids), 0.0)
    tl.store(out + rows * out_stride + columns, vectors.to(tl.float32), live)


@triton.jit
def add_and_normalize(
    residuals: tl.tensor,
    added: tl.tensor,
    weight: tl.tensor,
    outs: tl.tensor,
    live: tl.tensor,
    width: int,
    eps: float,
    gain: float,
) -> None:
    """`residuals` and `outs` point to whole rows. `added` has their values, or is None."""
    columns = tl.arange(0, live.shape[1])[None, :]
    gains = tl.load(weight + columns, columns < width, 0.0)
    x = tl.load(residuals, live, 0.0)
    if added is not None:
        x += added.to(tl.float32) * gain
    normed = x * inverse_rms(x * x, width, eps) * gains
    if added is not None:
        tl.debug_barrier()  # Several threads may have loaded an element that one of them stores.
        tl.store(residuals, x, live)
    tl.store(outs, normed, live)


@triton.jit(do_not_specialize=["num_rows"])
def add_rms_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    gain: float,
    num_rows: int,
    width: int,
    residual_stride: int,
    delta_stride: int,
    out_stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """COLUMNS covers the whole width."""
    wait_for_inputs(PDL)
    rows, columns, live = own_tile(num_rows, width, ROWS, COLUMNS)
    added = None if delta is None else tl.load(delta + rows * delta_stride + columns, live, 0.0)
    residuals = residual + rows * residual_stride + columns
    add_and_normalize(residuals, added, weight, out + rows * out_stride + columns, live, width, eps, gain)


@triton.jit(do_not_specialize=["num_rows"])
def silu_and_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    width: int,
    in_stride: int,
    out_stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    rows, columns, live = own_tile(num_rows, width, ROWS, COLUMNS)
    gate = tl.load(gate_up + rows * in_stride + columns, live, 0.0)
    up = tl.load(gate_up + rows * in_stride + width + columns, live, 0.0)
    tl.store(out + rows * out_stride + columns, silu_mul(gate, up), live)


@triton.jit
def _partners(HALF: tl.constexpr, TURNED: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The places of each pair's two elements in a head. Those past the TURNED pairs are paired too."""
    pairs = tl.arange(0, TILE)[None, :]
    if TURNED < HALF:
        first = tl.where(pairs < TURNED, pairs, TURNED + pairs)
        second = tl.where(pairs < TURNED, TURNED + pairs, HALF + pairs)
    else:
        first = pairs
        second = HALF + pairs
    return first, second


@triton.jit
def _rotated(
    heads: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    gains: tl.tensor,
    eps: float,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
) -> tl.tensor:
    """The pairs of the heads that [n, 1] pointers lead to, normed if there are gains, and rotated."""
    pairs = tl.arange(0, live.shape[1])[None, :]
    first, second = _partners(HALF, TURNED, live.shape[1])
    a = tl.load(heads + first, live, 0.0).to(tl.float32)
    b = tl.load(heads + second, live, 0.0).to(tl.float32)
    angles = rows.to(tl.int64) * TURNED + pairs
    c = tl.load(cos + angles, live & (pairs < TURNED), 1.0)
    s = tl.load(sin + angles, live & (pairs < TURNED), 0.0)
    if gains is not None:
        scale = inverse_rms(a * a + b * b, 2 * HALF, eps)
        a = a * scale * tl.load(gains + first, pairs < HALF, 0.0)
        b = b * scale * tl.load(gains + second, pairs < HALF, 0.0)
    return a * c - b * s, b * c + a * s


@triton.jit(do_not_specialize=["num_tokens"])
def rope_and_cache(
    qkv: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rope_rows: tl.tensor,
    seq_indices: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    eps: float,
    num_tokens: int,
    qkv_stride: int,
    query_stride: int,
    table_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens of one KV head, and GROUP_TILE of the query heads that share it.

    With no `keys` nothing is stored, and with no `values` the cache is latent.
    """
    wait_for_inputs(PDL)
    first = tl.program_id(0) * TOKENS
    kv_head = tl.program_id(1)
    dims = tl.arange(0, HALF_TILE)[None, :]

    pairs = tl.arange(0, TOKENS * GROUP_TILE)[:, None]
    query_tokens = (first + pairs // GROUP_TILE).to(tl.int64)
    members = tl.program_id(2) * GROUP_TILE + pairs % GROUP_TILE
    columns = (kv_head * GROUP + members) * 2 * HALF
    live_queries = (query_tokens < num_tokens) & (members < GROUP) & (dims < HALF)
    rows = tl.load(rope_rows + query_tokens, query_tokens < num_tokens, 0)
    heads = qkv + query_tokens * qkv_stride + columns
    query_a, query_b = _rotated(heads, rows, live_queries, query_gains, eps, cos, sin, HALF, TURNED)
    low, high = _partners(HALF, TURNED, HALF_TILE)

    if keys is not None:
        tokens = (first + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        live = (tokens < tl.where(tl.program_id(2) == 0, num_tokens, 0)) & (dims < HALF)
        at = tl.load(positions + tokens, tokens < num_tokens, 0)
        seq_index = tl.load(seq_indices + tokens, tokens < num_tokens, 0).to(tl.int64)
        block = tl.load(block_tables + seq_index * table_stride + at // BLOCK_SIZE, tokens < num_tokens, 0)
        own = qkv + tokens * qkv_stride + (KV_HEADS * GROUP + kv_head) * 2 * HALF
        angles = tl.load(rope_rows + tokens, tokens < num_tokens, 0)
        key_a, key_b = _rotated(own, angles, live, key_gains, eps, cos, sin, HALF, TURNED)
        if values is None:
            value_a, value_b = key_a, key_b
        else:
            value_a = tl.load(own + KV_HEADS * 2 * HALF + dims, live, 0.0).to(tl.float32)
            value_b = tl.load(own + KV_HEADS * 2 * HALF + HALF + dims, live, 0.0).to(tl.float32)
        # In a prefill tile, earlier tokens multiply this value by zero, and an infinity would reach them as
        # NaN. So the overflow moves to the key, which only this token and later ones read.
        finite = (tl.abs(value_a) < float("inf")) & (tl.abs(value_b) < float("inf"))
        sound = tl.min(finite.to(tl.int32), 1)[:, None] == 1
        slots = ((block.to(tl.int64) * KV_HEADS + kv_head) * BLOCK_SIZE + at % BLOCK_SIZE) * 2 * HALF
        STORED: tl.constexpr = keys.dtype.element_ty
        poison = tl.where(dims < TURNED, float("nan"), 0.0)
        tl.store(keys + slots + low, to_cache(tl.where(sound, key_a, poison), STORED), live)
        tl.store(keys + slots + high, to_cache(tl.where(sound, key_b, 0.0), STORED), live)
        if values is not None:
            tl.store(values + slots + dims, to_cache(tl.where(sound, value_a, 0.0), STORED), live)
            tl.store(values + slots + HALF + dims, to_cache(tl.where(sound, value_b, 0.0), STORED), live)
    tl.store(queries + query_tokens * query_stride + columns + low, query_a, live_queries)
    tl.store(queries + query_tokens * query_stride + columns + high, query_b, live_queries)
