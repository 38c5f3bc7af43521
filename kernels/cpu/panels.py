"""The layout in which the tile reads weights, and embeddings out of it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.cpu.jit import Array, kernel
from seriatim.kernels.cpu.simd import LANES, read
from seriatim.kernels.cpu.tile import BFLOAT16_PANEL, TILE_COLUMNS
from seriatim.kernels.matrices import Rows, in_chunks


def pack(weight: Rows, empty: Callable[..., Tensor]) -> Tensor:
    """[out, in] to [panels, in, a panel's columns], zero-padded to whole tiles."""
    columns, depth = weight.shape
    width = BFLOAT16_PANEL if weight.dtype == torch.bfloat16 else LANES
    packed = empty((columns + -columns % TILE_COLUMNS) // width, depth, width, dtype=weight.dtype)
    for first, rows in in_chunks(weight, TILE_COLUMNS):
        if weight.dtype == torch.bfloat16:
            lanes = pad_to_tiles(rows).view(-1, 2, width // 2, depth).permute(0, 3, 2, 1)
        else:
            lanes = pad_to_tiles(rows).view(-1, width, depth).permute(0, 2, 1)
        packed[first // width :][: len(lanes)].view(lanes.shape).copy_(lanes)
    return packed


def pad_to_tiles(values: Tensor) -> Tensor:
    missing = -len(values) % TILE_COLUMNS
    return (
        torch.cat([values, values.new_zeros(missing, *values.shape[1:])]) if missing else values.contiguous()
    )


@kernel
def embed(tokens: Array, packed: Array, paired: bool, first_id: int, num_ids: int, out: Array) -> None:
    _, depth, width = packed.shape
    for row in range(len(tokens)):
        index = tokens[row] - first_id
        column = index % width
        held = 0 <= index < num_ids
        lane = column % (width // 2) * 2 + column // (width // 2) if paired else column
        first = index // width * depth * width + lane
        for k in range(depth):
            out[row, k] = read(packed, first + k * width) if held else np.float32(0)
