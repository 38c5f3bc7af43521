"""Linear layers on tensor cores. Each output is one chain of K tiles, whatever the tile that holds it."""

import triton
import triton.language as tl

from seriatim.kernels.triton.activation import silu_of_pairs
from seriatim.kernels.triton.dependent_launch import wait_for_inputs

K_TILE = tl.constexpr(64)
_BAND = tl.constexpr(8)  # Row tiles that take a column of weights in turn, while it is in L2.


@triton.jit
def _corner(
    tile: int, num_rows: int, num_columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """A tile's first row and first column."""
    per_band = _BAND * tl.cdiv(num_columns, COLUMNS)
    band = tile // per_band
    place = tile % per_band
    height = tl.minimum(tl.cdiv(num_rows, ROWS) - band * _BAND, _BAND)
    return (band * _BAND + place % height) * ROWS, place // height * COLUMNS


@triton.jit
def _finish(
    total: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    first_column: int,
    num_rows: int,
    num_columns: int,
    out_stride: int,
    dtype: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Add the bias, apply the activation if there is one, and store the tile."""
    if bias is not None:
        biased = first_column + tl.arange(0, total.shape[1])
        total += tl.load(bias + biased, biased < num_columns, 0.0)[None, :]
    if GATED:
        total = silu_of_pairs(total, dtype)
        first_column //= 2
        num_columns //= 2
    rows = tl.arange(0, total.shape[0])[:, None]
    columns = tl.arange(0, total.shape[1])[None, :]
    out += first_row.to(tl.int64) * out_stride + first_column
    live = (first_row + rows < num_rows) & (first_column + columns < num_columns)
    tl.store(out + rows * out_stride + columns, total, live)


@triton.jit(do_not_specialize=["num_rows"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    num_columns: int,
    depth: int,
    x_stride: int,
    out_stride: int,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    RAGGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A turn of the loop takes UNROLL K tiles. RAGGED says that the last turn runs past `depth`."""
    wait_for_inputs(PDL)
    first_row, first_column = _corner(tl.program_id(0), num_rows, num_columns, ROWS, COLUMNS)
    rows = tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    ks = tl.arange(0, K_TILE)
    live_rows = first_row + rows < num_rows
    live_columns = first_column + columns < num_columns

    x += first_row.to(tl.int64) * x_stride
    weight += first_column.to(tl.int64) * depth
    x_offsets = rows[:, None] * x_stride + ks[None, :]
    weight_offsets = columns[None, :] * depth + ks[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(0, depth, UNROLL * K_TILE):
        for tile in tl.static_range(UNROLL):
            start = turn + tile * K_TILE
            x_mask = live_rows[:, None]
            weight_mask = live_columns[None, :]
            if RAGGED:
                x_mask &= start + ks[None, :] < depth
                weight_mask &= start + ks[:, None] < depth
            inputs = tl.load(x + start + x_offsets, x_mask, 0.0)
            weights = tl.load(weight + start + weight_offsets, weight_mask, 0.0)
            total = tl.dot(inputs, weights, total, input_precision="ieee")

    dtype: tl.constexpr = x.dtype.element_ty
    _finish(total, bias, out, first_row, first_column, num_rows, num_columns, out_stride, dtype, GATED)


@triton.jit(do_not_specialize=["num_rows"])
def persistent_linear(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    num_columns: int,
    depth: int,
    out_stride: int,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The same sums, from one program a multiprocessor that takes tiles in turn.

    The copy engine (TMA) fetches the operands, with zeros past their edges. The two loops become one, so a
    tile's first loads are in flight while the last tile is stored.
    """
    wait_for_inputs(PDL)
    num_tiles = tl.cdiv(num_rows, ROWS) * tl.cdiv(num_columns, COLUMNS)
    # The store counts tiles for itself. A value shared with the loads would keep them from running ahead.
    stored = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        row, column = _corner(tile, num_rows, num_columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for turn in range(tl.cdiv(depth, K_TILE)):
            inputs = x.load([row, turn * K_TILE])
            weights = weight.load([column, turn * K_TILE])
            total = tl.dot(inputs, weights.T, total, input_precision="ieee")
        stored += tl.num_programs(0)
        row, column = _corner(stored, num_rows, num_columns, ROWS, COLUMNS)
        _finish(total, bias, out, row, column, num_rows, num_columns, out_stride, x.dtype, GATED)
