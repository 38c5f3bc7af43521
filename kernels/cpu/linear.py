"""Linear layers in any weight format: all of a rank's experts in one call, or a lone weight as one expert.

The work is a list of (expert, block of its rows, tile of columns). Each thread streams the weights of an
equal stretch from front to back, and then takes what is left of its neighbour's from the back. A core that
another process has slowed thus does less.
"""

import numpy as np

from seriatim.kernels.cpu import amx, compressed, four_bit, quantized, simd
from seriatim.kernels.cpu.functions import exp
from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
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
    store,
    store_first,
    take_ticket,
    where_less,
)
from seriatim.kernels.cpu.tile import MAX_DEPTH, ROW_STRIDE, TILE_COLUMNS, multiply
from seriatim.kernels.matrices import CODES_PER_WORD

# This many rows of the input stay in the second-level cache while the weights stream past them.
_BLOCK_ROWS = 96
_SLAB = _BLOCK_ROWS * ROW_STRIDE  # A block's inputs are held as [depth / MAX_DEPTH, rows, ROW_STRIDE].
_STAGE_FLOATS = max(compressed.STAGE_FLOATS, four_bit.STAGE_FLOATS, quantized.STAGE_FLOATS)
_TICKET_STRIDE = 16  # Each counter has cache lines of its own.


def scratch_floats(depth: int) -> int:
    slabs = -(-depth // MAX_DEPTH)
    return (
        _STAGE_FLOATS + _BLOCK_ROWS * TILE_COLUMNS + slabs * (_SLAB + _BLOCK_ROWS * quantized.SLAB_SEGMENTS)
    )


@routine
def _gather(x: Array, pairs: Array, reuse: int, order: Array, out: Pointer) -> None:
    depth = x.shape[1]
    for row in range(len(pairs)):
        source = at(x, int64(pairs[row]) // reuse * depth)
        for first in range(0, depth, MAX_DEPTH):
            target = at(out, first // MAX_DEPTH * _SLAB + row * ROW_STRIDE)
            count = min(MAX_DEPTH, depth - first)
            if len(order):
                for k in range(count):
                    target[k] = source[order[first + k]]
            else:
                for k in range(0, count, LANES):
                    store(target, k, load_first(source, first + k, count - k, 0.0))


@routine
def _gather_rounded(x: Array, pairs: Array, reuse: int, padded_depth: int, out: Pointer) -> None:
    """The same in bfloat16, for the matrix instructions."""
    depth = x.shape[1]
    for row in range(len(pairs)):
        source = at(x, int64(pairs[row]) // reuse * depth)
        for first in range(0, depth, MAX_DEPTH):
            target = simd.as_shorts(at(out, first // MAX_DEPTH * _SLAB + row * ROW_STRIDE))
            for k in range(first, min(first + MAX_DEPTH, padded_depth), LANES):
                simd.store_bfloat16(target, k - first, load_first(source, k, depth - k, 0.0))


@routine
def _gated(first: Vector, second: Vector, gate: Array) -> Vector:
    g = even_lanes(first, second)
    u = odd_lanes(first, second)
    limit = splat(gate[1])
    floor = splat(-gate[1])
    g = where_less(limit, g, limit, g)
    u = where_less(limit, u, limit, where_less(u, floor, floor, u))
    return g / (splat(1.0) + exp(splat(-gate[0]) * g)) * (u + splat(gate[2]))


@routine
def _scatter(sums: Pointer, bias: Array, gate: Array, pairs: Array, column: int, out: Array) -> None:
    width = out.shape[1]
    for row in range(len(pairs)):
        first = load(sums, row * TILE_COLUMNS)
        second = load(sums, row * TILE_COLUMNS + LANES)
        if len(bias):
            first = first + load(bias, 0)
            second = second + load(bias, LANES)
        target = at(out, int64(pairs[row]) * width)
        if len(gate):
            store_first(target, column // 2, width - column // 2, _gated(first, second, gate))
        else:
            store_first(target, column, width - column, first)
            store_first(target, column + LANES, width - column - LANES, second)


@routine
def _list_blocks(starts: Array, threads: int) -> Array:
    """A counter for each thread, then the number of blocks, then each block's expert and first pair."""
    end = threads * _TICKET_STRIDE
    board = np.empty(end + 1 + 2 * (len(starts) + starts[-1] // _BLOCK_ROWS), np.int64)
    for thread in range(threads):
        board[thread * _TICKET_STRIDE] = 0
    count = 0
    for expert in range(len(starts) - 1):
        for start in range(starts[expert], starts[expert + 1], _BLOCK_ROWS):
            board[end + 1 + 2 * count] = expert
            board[end + 2 + 2 * count] = start
            count += 1
    board[end] = count
    return board


@routine
def _run_share(
    x: Array,
    starts: Array,
    pairs: Array,
    reuse: int,
    packed: Array,
    scales: Array | None,
    group_size: int,
    segment_scales: Array | None,
    row_scales: Array,
    encoding: int,
    headers: Array | None,
    escapes: Array | None,
    is_paired: bool | None,
    order: Array,
    bias: Array,
    gate: Array,
    out: Array,
    scratch: Array,
    board: Array,
    share: int,
) -> None:
    depth = x.shape[1]
    num_tiles = -(-out.shape[1] * (2 if len(gate) else 1) // TILE_COLUMNS)
    shares = len(scratch)
    stage = at(scratch, share * scratch.shape[1])
    sums = at(stage, _STAGE_FLOATS)
    inputs = at(sums, _BLOCK_ROWS * TILE_COLUMNS)
    blocks = at(board, shares * _TICKET_STRIDE + 1)
    items = blocks[-1] * num_tiles
    input_sums = at(inputs, -(-depth // MAX_DEPTH) * _SLAB)
    is_direct = False
    gathered = -1
    if is_paired is not None:
        depth += -depth % compressed.PAIRED_DEPTH
        amx.hold_tiles(True)
    for turn in range(2):
        owner = (share + turn) % shares
        step = 1 - 2 * turn
        first = items * owner // shares
        beyond = items * (owner + 1) // shares
        item = beyond - 1 if turn else first
        while take_ticket(at(board, owner * _TICKET_STRIDE)) < beyond - first:
            index = item // num_tiles
            tile = item % num_tiles
            expert = blocks[2 * index]
            start = blocks[2 * index + 1]
            block = pairs[start : min(start + _BLOCK_ROWS, starts[expert + 1])]
            if index != gathered:
                if is_paired is None:
                    _gather(x, block, reuse, order[expert * depth :], inputs)
                if is_paired is not None:
                    _gather_rounded(x, block, reuse, depth, inputs)
                if segment_scales is not None:
                    is_direct = quantized.prepare(
                        inputs, _SLAB, len(block), depth, encoding, group_size, input_sums
                    )
            gathered = index
            item = min(max(item + step, first), beyond - 1)
            rows = len(block)
            place = (expert * num_tiles + tile) * TILE_COLUMNS
            later = (blocks[item // num_tiles * 2] * num_tiles + item % num_tiles) * TILE_COLUMNS
            if headers is not None:
                units = -(-depth // compressed.UNIT_DEPTH)
                unit = place // TILE_COLUMNS * units
                own = at(packed, unit * compressed.UNIT_SHORTS)
                distance = later // TILE_COLUMNS * units - unit
                compressed.product(
                    inputs,
                    _SLAB,
                    rows,
                    depth,
                    own,
                    at(headers, unit),
                    at(escapes, 0),
                    distance,
                    is_paired,
                    sums,
                    stage,
                )
            elif segment_scales is not None:
                words = quantized.row_words(encoding, depth)
                quantized.product(
                    (inputs, _SLAB, rows, depth, input_sums, is_direct),
                    encoding,
                    at(packed, place * words),
                    at(segment_scales, place * quantized.row_scale_bytes(encoding, depth, group_size)),
                    row_scales[place:],
                    group_size,
                    at(packed, later * words),
                    sums,
                    stage,
                )
            elif scales is None:
                for k in range(0, depth, MAX_DEPTH):
                    a = at(inputs, k // MAX_DEPTH * _SLAB)
                    b = at(packed, place * depth + k * packed.shape[-1])
                    ahead = at(packed, later * depth + k * TILE_COLUMNS)
                    count = min(MAX_DEPTH, depth - k)
                    multiply(a, rows, b, depth * LANES, count, sums, TILE_COLUMNS, k > 0, ahead)
            if scales is not None:
                codes = at(packed, place * depth // CODES_PER_WORD)
                groups = at(scales, place * -(-depth // group_size))
                four_bit.product(inputs, _SLAB, rows, depth, codes, groups, group_size, sums, stage)
            _scatter(sums, bias[place:], gate, block, tile * TILE_COLUMNS, out)
    if is_paired is not None:
        amx.hold_tiles(False)


@kernel
def linear(
    x: Array,
    starts: Array,
    pairs: Array,
    reuse: int,
    packed: Array,
    scales: Array | None,
    group_size: int,
    segment_scales: Array | None,
    row_scales: Array,
    encoding: int,
    headers: Array | None,
    escapes: Array | None,
    is_paired: bool | None,
    order: Array,
    bias: Array,
    gate: Array,
    out: Array,
    scratch: Array,
) -> None:
    """Pair p reads row p // reuse of x. The weight's other arrays are flat, and empty if it has none such.

    `scales` are those of `four_bit`, and `segment_scales` the bytes of those of `quantized`.
    """
    board = _list_blocks(starts, len(scratch))
    for thread in prange(len(scratch)):
        share = int64(thread)
        _run_share(
            x,
            starts,
            pairs,
            reuse,
            packed,
            scales,
            group_size,
            segment_scales,
            row_scales,
            encoding,
            headers,
            escapes,
            is_paired,
            order,
            bias,
            gate,
            out,
            scratch,
            board,
            share,
        )
