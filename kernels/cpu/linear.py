"""Linear layers and embeddings over packed weights."""

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
from seriatim.kernels.cpu.simd import LANES, at, load, read, store, store_first
from seriatim.kernels.cpu.tile import TILE_COLUMNS, TILE_ROWS, multiply
from seriatim.kernels.matrices import Rows, in_chunks

# This many rows of the input stay in the second-level cache while the weights stream past them.
BLOCK_ROWS = 8 * TILE_ROWS
SCRATCH_FLOATS = BLOCK_ROWS * TILE_COLUMNS


def pack(weight: Rows) -> Tensor:
    """[out, in] to [panels, in, 16], zero-padded to whole tiles, in the lane order that the tile reads."""
    columns, depth = weight.shape
    packed = torch.empty((columns + -columns % TILE_COLUMNS) // LANES, depth, LANES, dtype=weight.dtype)
    for first, rows in in_chunks(weight, TILE_COLUMNS):
        if weight.dtype == torch.bfloat16:
            lanes = pad_to_tiles(rows).view(-1, 2, LANES // 2, depth).permute(0, 3, 2, 1)
        else:
            lanes = pad_to_tiles(rows).view(-1, LANES, depth).permute(0, 2, 1)
        packed[first // LANES :][: len(lanes)].view(lanes.shape).copy_(lanes)
    return packed


def pad_to_tiles(values: Tensor) -> Tensor:
    missing = -len(values) % TILE_COLUMNS
    return (
        torch.cat([values, values.new_zeros(missing, *values.shape[1:])]) if missing else values.contiguous()
    )


@routine
def _run_share(
    x: Array, packed: Array, bias: Array, out: Array, spill: Array, share: int, shares: int
) -> None:
    rows, depth = x.shape
    columns = out.shape[1]
    num_tiles = len(packed) // 2
    num_blocks = -(-rows // BLOCK_ROWS)
    block_rows = -(-rows // (num_blocks * TILE_ROWS)) * TILE_ROWS
    items = num_blocks * num_tiles
    for item in range(items * share // shares, items * (share + 1) // shares):
        row, column = item // num_tiles * block_rows, item % num_tiles * TILE_COLUMNS
        count = min(block_rows, rows - row)
        y = at(out, row * columns + column)
        direct = column + TILE_COLUMNS <= columns
        target, stride = (y, columns) if direct else (at(spill, 0), TILE_COLUMNS)
        panels, ahead = at(packed, column * depth), at(packed, (item + 1) % num_tiles * TILE_COLUMNS * depth)
        multiply(at(x, row * depth), depth, count, panels, depth * LANES, depth, target, stride, False, ahead)
        for r in range(count):
            for c in range(0, TILE_COLUMNS, LANES):
                if len(bias):
                    store(target, r * stride + c, load(target, r * stride + c) + load(bias, column + c))
                if not direct:
                    store_first(y, r * columns + c, columns - column - c, load(target, r * stride + c))


@kernel
def linear(x: Array, packed: Array, bias: Array, out: Array, scratch: Array) -> None:
    threads = len(scratch)
    for thread in prange(threads):
        _run_share(x, packed, bias, out, scratch[thread], int64(thread), threads)


@kernel
def embed(tokens: Array, packed: Array, paired: bool, first_id: int, num_ids: int, out: Array) -> None:
    width = out.shape[1]
    for row in prange(len(tokens)):
        index = tokens[row] - first_id
        lane = index % 8 * 2 + index % LANES // 8 if paired else index % LANES
        for k in range(width):
            held = 0 <= index < num_ids
            out[row, k] = read(packed, (index // LANES * width + k) * LANES + lane) if held else np.float32(0)
