"""Products with FP8, Int8, Int4 and NVFP4 weights, for a tile of 32 outputs.

The inputs are cut into segments of one span, at most 128 and within a group. A segment's sum is one chain of
fused multiply-adds over its unscaled codes, which starts from minus the zero point times the sum of the
inputs. One more multiply-add scales it and adds it to the output. So a weight costs one multiply-add, and not
two, and a single stream can keep up with memory.

A few rows take the codes straight from the registers, and more share a decoded copy, with the same sums. The
encoding is a number that the kernel branches on, so that all of them cost one compilation.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from seriatim.kernels.cpu import masked, segment_tiles, simd
from seriatim.kernels.cpu.decoders import DECODERS
from seriatim.kernels.cpu.jit import Array, routine
from seriatim.kernels.cpu.panels import pad_to_tiles
from seriatim.kernels.cpu.segment_tiles import SHORTEST_SPAN, STAGE_DEPTH
from seriatim.kernels.cpu.simd import LANES, Pointer, at, load, splat, store
from seriatim.kernels.cpu.tile import MAX_DEPTH, ROW_STRIDE, TILE_COLUMNS
from seriatim.kernels.matrices import Linear, Quantized

NUMBERS = {encoding: number for number, encoding in enumerate(DECODERS)}
STAGE_FLOATS = segment_tiles.STAGE_FLOATS
SLAB_SEGMENTS = MAX_DEPTH // SHORTEST_SPAN
_BITS = tuple(decoder.bits for decoder in DECODERS.values())
_SCALE_BYTES = tuple(decoder.scale_bytes for decoder in DECODERS.values())
_HAS_ZERO_POINTS = tuple(decoder.has_zero_points for decoder in DECODERS.values())
_OUTPUT_GAINS = np.array([2.0**decoder.lowered_bits for decoder in DECODERS.values()], np.float32)
_INPUT_GAINS = np.array(
    [
        [2.0 ** masked.raised_bits(each, *divmod(lane, LANES)) for lane in range(2 * LANES)]
        for each in DECODERS.values()
    ],
    np.float32,
)
_PADDED_DEPTH = 32  # The inputs are padded with zeros to a multiple of this.
_LONGEST_SPAN = STAGE_DEPTH // 2
_FEW_ROWS = 8
_RAISED_OFFSET = (
    _FEW_ROWS * ROW_STRIDE if masked.IS_USED else 0
)  # Raised inputs lie in the rows after theirs.
_TOO_LARGE_TO_RAISE = 2.0 ** (128 - masked.MOST_RAISED_BITS)
_CHUNK_BYTES = 1 << 20


def _span(depth: int, group_size: int) -> int:
    """The largest power of two that makes whole pairs of segments, none of which crosses a group's end."""
    sizes = _LONGEST_SPAN | (depth + -depth % _PADDED_DEPTH) // 2 | (group_size if group_size < depth else 0)
    return sizes & -sizes


_compiled_span = routine(_span)


def pack(
    weight: Quantized, bias: Tensor | None, empty: Callable[..., Tensor], outputs: Tensor | None = None
) -> Linear:
    """Codes as [tiles, steps, 32] words and scales as [tiles, groups, 32], zero-padded to whole tiles.

    `outputs` gives the rows another order. They are taken a few at a time, so the matrix is never copied.
    """
    columns, depth = weight.shape
    decoder = DECODERS[weight.encoding]
    outputs = torch.arange(columns) if outputs is None else outputs
    num_tiles = -(-columns // TILE_COLUMNS)
    row_bytes = (depth + -depth % _PADDED_DEPTH) * decoder.bits // 8
    codes = empty(num_tiles, row_bytes // 4, TILE_COLUMNS, dtype=torch.int32)
    scales = empty(num_tiles, weight.scales.shape[1], TILE_COLUMNS, dtype=weight.scales.dtype)
    segment_bytes = _span(depth, weight.group_size) * decoder.bits // 8
    at_once = max(1, _CHUNK_BYTES // (row_bytes * TILE_COLUMNS))
    for first in range(0, num_tiles, at_once):
        own = slice(first, first + at_once)
        chunk = weight[outputs[own.start * TILE_COLUMNS : own.stop * TILE_COLUMNS]]
        stored = chunk.codes.flatten().view(torch.uint8).view(len(chunk.codes), -1) ^ decoder.flipped
        rows = pad(stored, (0, row_bytes - stored.shape[1], 0, -len(stored) % TILE_COLUMNS))
        pairs = rows.view(len(rows), -1, 2, segment_bytes).short()
        shorts = (pairs[:, :, 0] | pairs[:, :, 1] << 8).view(-1)
        lanes = shorts.view(decoder.lane).view(len(rows) // TILE_COLUMNS, TILE_COLUMNS, -1)
        codes[own].view(decoder.lane).view(len(lanes), -1, TILE_COLUMNS).copy_(lanes.mT)
        scales[own].copy_(pad_to_tiles(chunk.scales).view(len(lanes), TILE_COLUMNS, -1).mT)
    bias = None if bias is None else pad_to_tiles(bias.float())
    row_scales = None if weight.row_scales is None else pad_to_tiles(weight.row_scales[outputs])
    return Linear(
        codes, bias, columns, depth, scales, weight.group_size, weight.order, weight.encoding, row_scales
    )


@routine
def row_words(encoding: int, depth: int) -> int:
    """Of one output's codes, which is also a tile's number of steps."""
    return (depth + -depth % _PADDED_DEPTH) * _BITS[encoding] // 32


@routine
def row_scale_bytes(encoding: int, depth: int, group_size: int) -> int:
    return -(-depth // group_size) * _SCALE_BYTES[encoding]


@routine
def _place(slab: int, row: int, k: int) -> int:
    return k // MAX_DEPTH * slab + row * ROW_STRIDE + k % MAX_DEPTH


@routine
def _raise_inputs(x: Pointer, slab: int, rows: int, padded: int, span: int, encoding: int) -> bool:
    """Returns whether masked codes can be used: no input overflows, and this thread keeps subnormals."""
    subnormal = np.int32(padded).view(np.float32)
    is_usable: bool = subnormal * _INPUT_GAINS[encoding, 0] != 0
    for row in range(rows):
        for k in range(0, padded, min(span, LANES)):
            place = _place(slab, row, k)
            inputs = simd.keep_first(load(x, place), span, 0.0)
            is_usable &= not simd.any_at_least(inputs * inputs, _TOO_LARGE_TO_RAISE**2)
            store(
                x,
                place + _RAISED_OFFSET,
                inputs * load(_INPUT_GAINS, (2 * encoding + (k & span > 0)) * LANES),
            )
    return is_usable


@routine
def prepare(
    x: Pointer, slab: int, rows: int, depth: int, encoding: int, group_size: int, input_sums: Pointer
) -> bool:
    """Pad a block of inputs, and sum each segment. Returns whether the block can take the direct tile."""
    padded = depth + -depth % _PADDED_DEPTH
    span = _compiled_span(depth, group_size)
    for row in range(rows):
        for k in range(depth, padded):
            x[_place(slab, row, k)] = 0
        for segment in range(padded // span if _HAS_ZERO_POINTS[encoding] else 0):
            first = _place(slab, row, segment * span)
            total = simd.keep_first(load(x, first), span, 0.0)
            for k in range(LANES, span, LANES):
                total = total + load(x, first + k)
            input_sums[row * (padded // span) + segment] = -simd.lane_sum(total) / _OUTPUT_GAINS[encoding]
    return rows <= _FEW_ROWS and (not masked.IS_USED or _raise_inputs(x, slab, rows, padded, span, encoding))


@routine
def product(
    block: tuple[Pointer, int, int, int, Pointer, bool],
    encoding: int,
    codes: Pointer,
    scales: Pointer,
    row_scales: Array,
    group_size: int,
    ahead: Pointer,
    sums: Pointer,
    stage: Pointer,
) -> None:
    """sums[rows, 32] = a block of inputs, as `prepare` left it, @ one tile of weights.

    Each MAX_DEPTH of x starts `slab` further on. Meanwhile the tile of codes at `ahead` is prefetched.
    """
    x, slab, rows, depth, input_sums, is_direct = block
    for first in range(0, rows * TILE_COLUMNS, LANES):
        store(sums, first, splat(0.0))
    padded = depth + -depth % _PADDED_DEPTH
    span = _compiled_span(depth, group_size)
    stride = padded // span
    tile = (codes, scales, ahead, row_words(encoding, depth), span, group_size, (depth - 1) // group_size)
    length = MAX_DEPTH if is_direct else STAGE_DEPTH
    for k in range(0, padded, length):
        num_segments = min(length, padded - k) // span
        stretch = tile + (k // span // 2, num_segments // 2)  # noqa: RUF005  (Numba cannot unpack it.)
        if not is_direct:
            segment_tiles.decode(encoding, stretch, stage)
        row = 0
        while row < rows:
            inputs = at(x, _place(slab, row, k))
            totals = at(input_sums, row * stride + k // span)
            out = at(sums, row * TILE_COLUMNS)
            if is_direct:
                raised = at(inputs, _RAISED_OFFSET)
                segment_tiles.direct_tile(encoding, rows - row, stretch, raised, totals, stride, out)
                row += 2
            else:
                row += segment_tiles.staged_tile(
                    rows - row,
                    inputs,
                    totals,
                    stride,
                    out,
                    stage,
                    span,
                    num_segments,
                    _HAS_ZERO_POINTS[encoding],
                )
    for first in range(0, rows * TILE_COLUMNS, LANES):
        finished = load(sums, first) * splat(_OUTPUT_GAINS[encoding])
        store(sums, first, finished * load(row_scales, first % TILE_COLUMNS) if len(row_scales) else finished)
