"""Linear layers for all of a rank's experts in one call, in any weight format.

The work is a list of (expert, block of its rows, tile of columns). Threads take equal stretches of it, so
each streams its weights from front to back.
"""

from seriatim.kernels.cpu import four_bit
from seriatim.kernels.cpu.functions import exp
from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
from seriatim.kernels.cpu.linear import BLOCK_ROWS
from seriatim.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    at,
    even_lanes,
    load,
    load_first,
    odd_lanes,
    splat,
    store_first,
    where_less,
)
from seriatim.kernels.cpu.tile import TILE_COLUMNS, multiply
from seriatim.kernels.matrices import CODES_PER_WORD

# Reading a tile's weights takes about as long as multiplying this many rows by them.
_READ_COST = 6


def scratch_floats(depth: int) -> int:
    return four_bit.STAGE_FLOATS + BLOCK_ROWS * (TILE_COLUMNS + depth)


@routine
def _gather(x: Array, pairs: Array, reuse: int, order: Array, out: Pointer) -> None:
    depth = x.shape[1]
    for row in range(len(pairs)):
        source, target = at(x, int64(pairs[row]) // reuse * depth), at(out, row * depth)
        if len(order):
            for k in range(depth):
                target[k] = source[order[k]]
        else:
            for k in range(0, depth, LANES):
                store_first(target, k, depth - k, load_first(source, k, depth - k, 0.0))


@routine
def _gated(first: Vector, second: Vector, gate: Array) -> Vector:
    g, u, limit, floor = even_lanes(first, second), odd_lanes(first, second), splat(gate[1]), splat(-gate[1])
    g, u = where_less(limit, g, limit, g), where_less(limit, u, limit, where_less(u, floor, floor, u))
    return g / (splat(1.0) + exp(splat(-gate[0]) * g)) * (u + splat(gate[2]))


@routine
def _scatter(sums: Pointer, bias: Array, gate: Array, pairs: Array, column: int, out: Array) -> None:
    width = out.shape[1]
    for row in range(len(pairs)):
        first, second = load(sums, row * TILE_COLUMNS), load(sums, row * TILE_COLUMNS + LANES)
        if len(bias):
            first, second = first + load(bias, 0), second + load(bias, LANES)
        target = at(out, int64(pairs[row]) * width)
        if len(gate):
            store_first(target, column // 2, width - column // 2, _gated(first, second, gate))
        else:
            store_first(target, column, width - column, first)
            store_first(target, column + LANES, width - column - LANES, second)


@routine
def _run_share(
    x: Array,
    starts: Array,
    pairs: Array,
    reuse: int,
    packed: Array,
    scales: Array | None,
    group_size: int,
    order: Array,
    bias: Array,
    gate: Array,
    out: Array,
    scratch: Array,
    share: int,
    shares: int,
) -> None:
    depth, num_tiles = x.shape[1], -(-out.shape[1] * (2 if len(gate) else 1) // TILE_COLUMNS)
    stage, sums = at(scratch, 0), at(scratch, four_bit.STAGE_FLOATS)
    inputs, total = at(sums, BLOCK_ROWS * TILE_COLUMNS), 0
    for expert in range(len(starts) - 1):
        count = starts[expert + 1] - starts[expert]
        total += (count + -(-count // BLOCK_ROWS) * _READ_COST) * num_tiles
    # What is left to pass before this thread's stretch begins, and before it ends.
    before, left = total * share // shares, total * (share + 1) // shares

    for expert in range(len(starts) - 1):
        for start in range(starts[expert], starts[expert + 1], BLOCK_ROWS):
            block = pairs[start : min(start + BLOCK_ROWS, starts[expert + 1])]
            rows, cost = len(block), len(block) + _READ_COST
            first, last = max(0, -(-before // cost)), min(num_tiles, -(-left // cost))
            before, left = before - cost * num_tiles, left - cost * num_tiles
            if first < last:
                _gather(x, block, reuse, order[expert * depth :], inputs)
            for tile in range(first, last):
                place = (expert * num_tiles + tile) * TILE_COLUMNS
                if scales is None:
                    b, ahead = at(packed, place * depth), at(packed, (place + TILE_COLUMNS) * depth)
                    multiply(inputs, depth, rows, b, depth * LANES, depth, sums, TILE_COLUMNS, False, ahead)
                if scales is not None:
                    codes = at(packed, place * depth // CODES_PER_WORD)
                    groups = at(scales, place * -(-depth // group_size))
                    four_bit.product(inputs, rows, depth, codes, groups, group_size, sums, stage)
                _scatter(sums, bias[place:], gate, block, tile * TILE_COLUMNS, out)


@kernel
def linear(
    x: Array,
    starts: Array,
    pairs: Array,
    reuse: int,
    packed: Array,
    scales: Array | None,
    group_size: int,
    order: Array,
    bias: Array,
    gate: Array,
    out: Array,
    scratch: Array,
) -> None:
    """Pair p reads row p // reuse of x. The weight's arrays are flat, and empty if it has none such."""
    threads = len(scratch)
    for thread in prange(threads):
        _run_share(
            x,
            starts,
            pairs,
            reuse,
            packed,
            scales,
            group_size,
            order,
            bias,
            gate,
            out,
            scratch[thread],
            int64(thread),
            threads,
        )
