"""Linear layers for all of a rank's experts in one launch, in any weight format.

A lone quantised weight is one expert that has every row. The product is taken transposed, with the weights
on the left: that is the operand which Hopper reads from registers, where codes are widened, and it lets a
few rows use a tall tile. Each output is one chain along the inputs, as in a dense layer.
"""

import triton
import triton.language as tl

from seriatim.kernels.triton.activation import clamped_of_pairs, silu_of_pairs
from seriatim.kernels.triton.dependent_launch import wait_for_inputs
from seriatim.kernels.triton.eight_bit import widen_fp8, widen_int8
from seriatim.kernels.triton.four_bit import PACKED_TILE, widen_int4, widen_mxfp4, widen_nvfp4
from seriatim.kernels.triton.linear import K_TILE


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
def _float_product(
    sources: tl.tensor,
    live_rows: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    num_columns: int,
    depth: int,
    UNROLL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """[columns, rows] sums, from [1, rows] pointers to the inputs."""
    ks = tl.arange(0, K_TILE)
    total = tl.zeros((columns.shape[0], live_rows.shape[0]), tl.float32)
    for turn in range(0, depth, UNROLL * K_TILE):
        for tile in tl.static_range(UNROLL):
            inputs = turn + tile * K_TILE + ks
            x_mask = live_rows[None, :]
            weight_mask = (columns < num_columns)[:, None]
            if RAGGED:
                x_mask &= inputs[:, None] < depth
                weight_mask &= inputs[None, :] < depth
            values = tl.load(sources + inputs[:, None], x_mask, 0.0)
            weights = tl.load(weight + columns[:, None] * depth + inputs[None, :], weight_mask, 0.0)
            total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    return total


@triton.jit
def _awaited(total: tl.tensor) -> tl.tensor:
    """The same values, by no instruction. To Triton it is a use, so their product cannot stay in flight."""
    return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=False, pack=1)


@triton.jit
def _part_scales(
    scales: tl.tensor,
    live: tl.tensor,
    start: int,
    num_columns: int,
    depth: int,
    PART: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The words of scales for the part from input `start`, from [columns, 1] pointers to the first."""
    if SPAN >= PART:
        words = tl.load(scales + tl.minimum(start, depth - 1) // GROUP * num_columns, live, 0)
    else:
        firsts = start + tl.arange(0, PART // SPAN)[None, :] * SPAN
        words = tl.load(scales + firsts // GROUP * num_columns, live & (firsts < depth), 0)
        words = tl.broadcast_to(words[:, :, None], (scales.shape[0], PART // SPAN, SPAN))
        words = tl.reshape(words, (scales.shape[0], PART))
    return words


@triton.jit
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    INDEX: tl.constexpr,
    dtype: tl.constexpr,
    ENCODING: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """The weights of code INDEX in each int16."""
    if ENCODING == "mxfp4":
        weights = widen_mxfp4(codes, scales, INDEX, dtype, PAIRED)
    elif ENCODING == "nvfp4":
        weights = widen_nvfp4(codes, scales, INDEX, dtype, PAIRED)
    elif ENCODING == "fp8":
        weights = widen_fp8(codes, scales, INDEX, dtype, PAIRED)
    elif ENCODING == "int8":
        weights = widen_int8(codes, scales, INDEX, dtype, PAIRED, False)
    elif ENCODING == "asymmetric int8":
        weights = widen_int8(codes, scales, INDEX, dtype, PAIRED, True)
    else:
        weights = widen_int4(codes, scales, INDEX, dtype, PAIRED)
    return weights


@triton.jit
def _quantized_product(
    sources: tl.tensor,
    live_rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    columns: tl.tensor,
    num_columns: int,
    depth: int,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    PART: tl.constexpr,
    PAIRED: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    RAGGED: tl.constexpr,
    SYNCHRONOUS: tl.constexpr,
) -> tl.tensor:
    """The same, PART inputs at a time. A word of scales covers GROUP inputs, and none ends inside SPAN."""
    PER_SHORT: tl.constexpr = 16 // BITS
    PARTS: tl.constexpr = PACKED_TILE // PART
    ks = tl.arange(0, PART)
    live = (columns < num_columns)[:, None]
    weight += columns[:, None] * PART + ks[None, :]
    scales += columns[:, None]
    total = tl.zeros((columns.shape[0], live_rows.shape[0]), tl.float32)
    for turn in range(tl.cdiv(depth, PACKED_TILE)):
        for part in tl.static_range(PARTS):
            if part % PER_SHORT == 0:
                tile = turn * (PARTS // PER_SHORT) + part // PER_SHORT
                codes = tl.load(weight + tile * num_columns * PART, live, 0)
            start = turn * PACKED_TILE + part * PART
            inputs = start + ks
            x_mask = live_rows[None, :]
            if RAGGED:
                x_mask &= inputs[:, None] < depth
            if order is not None:
                inputs = tl.load(order + inputs, inputs < depth, 0)
            values = tl.load(sources + inputs[:, None], x_mask, 0.0)
            if part * PART % SPAN == 0:
                words = _part_scales(scales, live, start, num_columns, depth, PART, GROUP, SPAN)
            weights = _widen(codes, words, part % PER_SHORT, values.dtype, ENCODING, PAIRED)
            total = tl.dot(weights, values, total, input_precision="ieee")
            if SYNCHRONOUS:
                total = _awaited(total)
    return total


@triton.jit(do_not_specialize=["num_rows", "num_groups"])
def grouped_linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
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
    num_groups: int,
    x_stride: int,
    out_stride: int,
    REUSE: tl.constexpr,
    GATE: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    PART: tl.constexpr,
    PAIRED: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    RAGGED: tl.constexpr,
    SYNCHRONOUS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Pair p reads row p // REUSE of x. The grid has as many blocks of rows as any routing could need.

    GATE is "clamped" for experts, "silu" for a dense MLP, or "" for none. SYNCHRONOUS finishes each product
    before the next starts: on Hopper, ptxas before 13.3 may reuse the registers of one that is in flight.
    """
    wait_for_inputs(PDL)
    column_tiles = tl.cdiv(num_columns, COLUMNS)
    block = tl.program_id(0) // column_tiles
    first_column = tl.program_id(0) % column_tiles * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    if starts is None:
        expert = tl.zeros((), tl.int64)
        rows = (block * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        live_rows = rows < num_rows
    else:
        expert, first, end = _find_block(starts, block, num_experts, ROWS, EXPERTS)
        if first >= end:
            return
        live_rows = first + tl.arange(0, ROWS) < end
        rows = tl.load(pairs + first + tl.arange(0, ROWS), live_rows, 0).to(tl.int64)

    sources = x + (rows // REUSE * x_stride)[None, :]
    if scales is None:
        weight += expert * num_columns * depth
        total = _float_product(sources, live_rows, weight, columns, num_columns, depth, UNROLL, RAGGED)
    else:
        weight += expert * num_columns * tl.cdiv(depth, PACKED_TILE) * (PACKED_TILE * BITS // 16)
        scales += expert * num_columns * num_groups
        if order is not None:
            order += expert * depth
        total = _quantized_product(
            sources, live_rows, weight, scales, order, columns, num_columns, depth,
            ENCODING, BITS, PART, PAIRED, GROUP, SPAN, RAGGED, SYNCHRONOUS,
        )  # fmt: skip

    if row_scales is not None:
        total *= tl.load(row_scales + expert * num_columns + columns, columns < num_columns, 0.0)[:, None]
    if bias is not None:
        total += tl.load(bias + expert * num_columns + columns, columns < num_columns, 0.0)[:, None]
    result = tl.trans(total)
    if GATE == "silu":
        result = silu_of_pairs(result, x.dtype.element_ty)
    elif GATE == "clamped":
        result = clamped_of_pairs(result, gain, limit, shift)
    SHRINK: tl.constexpr = COLUMNS // result.shape[1]
    outputs = (first_column // SHRINK + tl.arange(0, result.shape[1]))[None, :]
    live = live_rows[:, None] & (outputs < num_columns // SHRINK)
    tl.store(out + rows[:, None] * out_stride + outputs, result, live)
