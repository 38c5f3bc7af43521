"""Linear layers on tensor cores. Each output is one chain of K tiles, whatever the tile that holds it."""

import triton
import triton.language as tl

K_TILE = tl.constexpr(64)
_BAND = tl.constexpr(8)  # Row tiles that take a column of weights in turn, while it is in L2.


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """A turn of the loop takes UNROLL K tiles. RAGGED says that the last turn runs past `depth`."""
    per_band = _BAND * tl.cdiv(num_columns, COLUMNS)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(num_rows, ROWS) - band * _BAND, _BAND)
    first_row, first_column = (band * _BAND + place % height) * ROWS, place // height * COLUMNS
    rows, columns, ks = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, K_TILE)
    live_rows, live_columns = first_row + rows < num_rows, first_column + columns < num_columns

    x += first_row.to(tl.int64) * x_stride
    weight += first_column.to(tl.int64) * depth
    x_offsets = rows[:, None] * x_stride + ks[None, :]
    weight_offsets = columns[None, :] * depth + ks[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(0, depth, UNROLL * K_TILE):
        for tile in tl.static_range(UNROLL):
            start = turn + tile * K_TILE
            x_mask, weight_mask = live_rows[:, None], live_columns[None, :]
            if RAGGED:
                x_mask &= start + ks[None, :] < depth
                weight_mask &= start + ks[:, None] < depth
            inputs = tl.load(x + start + x_offsets, x_mask, 0.0)
            weights = tl.load(weight + start + weight_offsets, weight_mask, 0.0)
            total = tl.dot(inputs, weights, total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + first_column + columns, live_columns, 0.0)[None, :]
    out += first_row.to(tl.int64) * out_stride + first_column
    tl.store(
        out + rows[:, None] * out_stride + columns[None, :], total, live_rows[:, None] & live_columns[None, :]
    )
