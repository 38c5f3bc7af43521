"""Kernels that treat each token on its own: norms, the gated activation, rope and the cache write."""

import numpy as np

from seriatim.kernels.cpu.functions import exp
from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
from seriatim.kernels.cpu.simd import (
    LANES,
    Pointer,
    at,
    fma,
    lane_sum,
    load_first,
    splat,
    stack_floats,
    store_first,
    write,
)

# Below this many tokens, waking the other threads costs more than they save.
PARALLEL_ROWS = 16


@routine
def normalize(x: Pointer, weight: Pointer, width: int, eps: float, out: Pointer) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        values = load_first(x, i, width - i, 0.0)
        squares = fma(values, values, squares)
    scale = splat(np.float32(1) / np.sqrt(lane_sum(squares) / np.float32(width) + np.float32(eps)))
    for i in range(0, width, LANES):
        left = width - i
        store_first(out, i, left, load_first(x, i, left, 0.0) * scale * load_first(weight, i, left, 0.0))


@routine
def _add_rms_norm_row(
    residual: Array, delta: Array, gain: float, weight: Array, eps: float, out: Array, row: int
) -> None:
    width = len(weight)
    x = at(residual, row * width)
    if len(delta):
        for i in range(0, width, LANES):
            left = width - i
            added = load_first(delta, row * width + i, left, 0.0) * splat(gain)
            store_first(x, i, left, load_first(x, i, left, 0.0) + added)
    normalize(x, at(weight, 0), width, eps, at(out, row * width))


@kernel
def add_rms_norm(residual: Array, delta: Array, gain: float, weight: Array, eps: float, out: Array) -> None:
    if len(out) < PARALLEL_ROWS:
        for row in range(len(out)):
            _add_rms_norm_row(residual, delta, gain, weight, eps, out, row)
    else:
        for row in prange(len(out)):
            _add_rms_norm_row(residual, delta, gain, weight, eps, out, int64(row))


@routine
def _silu_and_mul_row(gate_up: Array, out: Array, row: int) -> None:
    width = out.shape[1]
    source = at(gate_up, 2 * row * width)
    for i in range(0, width, LANES):
        gate = load_first(source, i, width - i, 0.0)
        up = load_first(source, width + i, width - i, 0.0)
        store_first(out, row * width + i, width - i, gate / (splat(1.0) + exp(splat(0.0) - gate)) * up)


@kernel
def silu_and_mul(gate_up: Array, out: Array) -> None:
    if len(out) < PARALLEL_ROWS:
        for row in range(len(out)):
            _silu_and_mul_row(gate_up, out, row)
    else:
        for row in prange(len(out)):
            _silu_and_mul_row(gate_up, out, int64(row))


@routine
def _rotate(x: Pointer, cos: Pointer, sin: Pointer, half: int, out: Pointer) -> None:
    for i in range(0, half, LANES):
        left = half - i
        a = load_first(x, i, left, 0.0)
        b = load_first(x, half + i, left, 0.0)
        c = load_first(cos, i, left, 0.0)
        s = load_first(sin, i, left, 0.0)
        store_first(out, i, left, a * c - b * s)
        store_first(out, half + i, left, b * c + a * s)


@routine
def _rope_row(
    qkv: Array,
    query_norm: Array,
    key_norm: Array,
    eps: float,
    cos: Array,
    sin: Array,
    position: int,
    block_table: Array,
    block_size: int,
    keys: Array,
    values: Array,
    queries: Array,
) -> None:
    kv_heads, _, head_dim, _ = keys.shape
    heads = len(queries) // head_dim
    key_buffer = stack_floats()
    num_keys = kv_heads if len(qkv) > len(queries) else 0
    slot = int64(block_table[position // block_size]) * block_size + position % block_size
    for head in range(heads + num_keys):
        x = at(qkv, head * head_dim)
        turned = at(queries, head * head_dim) if head < heads else key_buffer
        if len(query_norm):
            normalize(x, at(query_norm, 0) if head < heads else at(key_norm, 0), head_dim, eps, turned)
            x = turned
        _rotate(x, at(cos, 0), at(sin, 0), len(cos), turned)
        for d in range(2 * len(cos), head_dim):
            turned[d] = x[d]
        if head >= heads:
            key = at(keys, ((head - heads) * keys.shape[1] + slot // LANES) * head_dim * LANES + slot % LANES)
            for d in range(head_dim):
                write(key, d * LANES, turned[d])
    for head in range(num_keys if values.size else 0):
        value = at(values, (head * values.shape[1] + slot) * values.shape[2])
        for d in range(head_dim):
            write(value, d, qkv[(heads + kv_heads + head) * head_dim + d])


@kernel
def rope_and_cache(
    qkv: Array,
    query_norm: Array,
    key_norm: Array,
    eps: float,
    cos: Array,
    sin: Array,
    rope_rows: Array,
    seq_indices: Array,
    positions: Array,
    block_tables: Array,
    block_size: int,
    keys: Array,
    values: Array,
    queries: Array,
) -> None:
    if len(qkv) < PARALLEL_ROWS:
        for t in range(len(qkv)):
            x = qkv[t]
            position = positions[t]
            table = block_tables[seq_indices[t]]
            q = queries[t]
            c = cos[rope_rows[t]]
            s = sin[rope_rows[t]]
            _rope_row(x, query_norm, key_norm, eps, c, s, position, table, block_size, keys, values, q)
    else:
        for t in prange(len(qkv)):
            x = qkv[t]
            position = positions[t]
            table = block_tables[seq_indices[t]]
            q = queries[t]
            c = cos[rope_rows[t]]
            s = sin[rope_rows[t]]
            _rope_row(x, query_norm, key_norm, eps, c, s, position, table, block_size, keys, values, q)
