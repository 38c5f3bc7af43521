"""Linear layers for all of a rank's experts in one launch, in any weight format.

A lone four-bit weight is one expert that has every row. The product is taken transposed, with the weights
on the left: that is the operand which Hopper reads from registers, where codes are widened, and it lets a
few rows use a tall tile. Each output is one chain of K tiles, as in a dense layer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seriatim.kernels.matrices import CODES_PER_WORD, ZERO_POINT_MASK, FourBit
from seriatim.kernels.triton.linear import K_TILE

_TILE_WORDS = tl.constexpr(K_TILE.value // CODES_PER_WORD)
_ZERO_POINT = tl.constexpr(ZERO_POINT_MASK)


def pack(weight: FourBit, device: torch.device) -> tuple[Tensor, Tensor]:
    """Codes as [K tiles, out, 8] words, so that a tile is one stretch of memory. Scales as [groups, out].

    A K tile's two MXFP4 scales share an int16. After a load of single bytes, Triton would feed K to the older
    matrix instruction in another order than to the newer.
    """
    scales = weight.scales
    if scales.dtype == torch.uint8:
        scales = torch.nn.functional.pad(scales, (0, scales.shape[1] % 2)).contiguous().view(torch.int16)
    words = torch.nn.functional.pad(weight.words, (0, -weight.words.shape[1] % _TILE_WORDS.value))
    tiled = words.view(len(words), -1, _TILE_WORDS.value).transpose(0, 1)
    return tiled.contiguous().to(device), scales.T.contiguous().to(device)


@triton.jit
def _find_block(
    starts: tl.tensor, block: int, num_experts: int, ROWS: tl.constexpr, EXPERTS: tl.constexpr
) -> tl.tensor:
    """A block's expert, its first place in the pairs, and where that expert's pairs end."""
    experts = tl.arange(0, EXPERTS)
    firsts = tl.load(starts + experts, experts < num_experts, 0)
    ends = tl.load(starts + experts + 1, experts < num_experts, 0)
    blocks = (ends - firsts + ROWS - 1) // ROWS
    passed = tl.cumsum(blocks, 0)
    own = (passed - blocks <= block) & (block < passed)
    first = tl.sum(tl.where(own, firsts + (block - passed + blocks) * ROWS, 0))
    return tl.sum(tl.where(own, experts, 0)).to(tl.int64), first, tl.sum(tl.where(own, ends, 0))


@triton.jit
def _widened(
    words: tl.tensor,
    scales: tl.tensor,
    start: int,
    columns: tl.tensor,
    num_columns: int,
    depth: int,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """[columns, K_TILE] weights from input `start`, exact in float32.

    Each stored scale covers GROUP inputs, and no group ends inside SPAN inputs.
    """
    live = (columns < num_columns)[:, None]
    offsets = tl.arange(0, _TILE_WORDS)[None, :]
    places = (start // K_TILE * num_columns + columns)[:, None] * _TILE_WORDS + offsets
    packed = tl.load(words + places, live & (start + tl.zeros_like(offsets) < depth), 0)
    codes = packed[:, :, None] << (28 - 4 * tl.arange(0, 8))[None, None, :]
    codes = tl.reshape(codes, (columns.shape[0], K_TILE // SPAN, SPAN))  # Each is now at the top of its word.
    firsts = start + tl.arange(0, K_TILE // SPAN)[None, :] * SPAN
    scale = tl.load(scales + firsts // GROUP * num_columns + columns[:, None], live & (firsts < depth), 0)
    if scales.dtype.element_ty == tl.int16:
        # With its sign, exponent and mantissa at their places in a float32, a code is 2^-126 of its value.
        values = ((codes >> 6) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
        exponents = (scale.to(tl.int32) >> firsts // SPAN % 2 * 8) & 255
        weights = values * (exponents << 23).to(tl.float32, bitcast=True)[:, :, None]
    else:
        # As the last bits of 2^23, which spares a conversion.
        values = ((codes >> 28) & 15 | 0x4B000000).to(tl.float32, bitcast=True)
        scale = scale[:, :, None]
        zero = (scale & _ZERO_POINT | 0x4B000000).to(tl.float32, bitcast=True)
        weights = (values - zero) * (scale & (-1 - _ZERO_POINT)).to(tl.float32, bitcast=True)
    return tl.reshape(weights, (columns.shape[0], K_TILE))


@triton.jit
def _gated(total: tl.tensor, gain: float, limit: float, shift: float) -> tl.tensor:
    g, u = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
    g, u = tl.where(g > limit, limit, g), tl.where(u > limit, limit, tl.where(u < -limit, -limit, u))
    return g / (1.0 + tl.exp(-gain * g)) * (u + shift)


@triton.jit(do_not_specialize=["num_rows"])
def grouped_linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    gain: float,
    limit: float,
    shift: float,
    num_rows: int,
    num_experts: int,
    num_columns: int,
    depth: int,
    x_stride: int,
    out_stride: int,
    REUSE: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Pair p reads row p // REUSE of x. The grid has as many blocks of rows as any routing could need."""
    column_tiles = tl.cdiv(num_columns, COLUMNS)
    block, first_column = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * COLUMNS
    columns, ks = first_column + tl.arange(0, COLUMNS), tl.arange(0, K_TILE)
    if starts is None:
        expert, rows = tl.zeros((), tl.int64), (block * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        live_rows = rows < num_rows
    else:
        expert, first, end = _find_block(starts, block, num_experts, ROWS, EXPERTS)
        if first >= end:
            return
        live_rows = first + tl.arange(0, ROWS) < end
        rows = tl.load(pairs + first + tl.arange(0, ROWS), live_rows, 0).to(tl.int64)

    if scales is None:
        weight += expert * num_columns * depth
    else:
        weight += expert * num_columns * tl.cdiv(depth, K_TILE) * _TILE_WORDS
        scales += expert * num_columns * tl.cdiv(depth, GROUP)
    sources = x + (rows // REUSE * x_stride)[None, :]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for turn in range(0, depth, UNROLL * K_TILE):
        for tile in tl.static_range(UNROLL):
            start = turn + tile * K_TILE
            x_mask, weight_mask, inputs = live_rows[None, :], (columns < num_columns)[:, None], start + ks
            if RAGGED:
                x_mask &= start + ks[:, None] < depth
                weight_mask &= start + ks[None, :] < depth
            if order is not None:
                inputs = tl.load(order + expert * depth + inputs, inputs < depth, 0)
            values = tl.load(sources + inputs[:, None], x_mask, 0.0)
            if scales is None:
                weights = tl.load(weight + columns[:, None] * depth + start + ks[None, :], weight_mask, 0.0)
            else:
                weights = _widened(weight, scales, start, columns, num_columns, depth, GROUP, SPAN)
            total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + expert * num_columns + columns, columns < num_columns, 0.0)[:, None]
    targets = out + rows[:, None] * out_stride
    if GATED:
        halves = (first_column // 2 + tl.arange(0, COLUMNS // 2))[None, :]
        live = live_rows[:, None] & (halves < num_columns // 2)
        tl.store(targets + halves, _gated(tl.trans(total), gain, limit, shift), live)
    else:
        tl.store(
            targets + columns[None, :], tl.trans(total), live_rows[:, None] & (columns < num_columns)[None, :]
        )
