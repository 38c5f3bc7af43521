"""The layout in which the tile reads float16 and float32 weights, and embeddings out of it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.cpu.jit import Array, kernel
from seriatim.kernels.cpu.simd import LANES, read
from seriatim.kernels.cpu.tile import TILE_COLUMNS
from seriatim.kernels.matrices import Rows, in_chunks


def pack(weight: Rows, empty: Callable[..., Tensor]) -> Tensor:
    """[out, in] to [panels, in, a panel's columns], zero-padded to whole tiles."""
    columns, depth = weight.shape
    packed = empty((columns + -columns % TILE_COLUMNS) // LANES, depth, LANES, dtype=weight.dtype)
    for first, rows in in_chunks(weight, TILE_COLUMNS):
        lanes = pad_to_tiles(rows).view(-1, LANES, depth).permute(0, 2, 1)
        packed[first // LANES :][: len(lanes)].copy_(lanes)
    return packed


def pad_to_tiles(values: Tensor) -> Tensor:
    missing = -len(values) % TILE_COLUMNS
    return (
        torch.cat([values, values.new_zeros(missing, *values.shape[1:])]) if missing else values.contiguous()
    )


@kernel
def embed(tokens: Array, packed: Array, first_id: int, num_ids: int, out: Array) -> None:
    _, depth, width = packed.shape
    for row in range(len(tokens)):
        index = tokens[row] - first_id
        held = 0 <= index < num_ids
        first = index // width * depth * width + index % width
        for k in range(depth):
            out[row, k] = read(packed, first + k * width) if held else np.float32(0)
