"""What several publishers store alike: grids of scales, FP8 and NVFP4 weights, and shuffled inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from seriatim.kernels.matrices import (
    CODES_PER_WORD,
    NVFP4_GROUP,
    Encoding,
    Matrix,
    Quantized,
    unpack_codes,
)
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.base import Shape
from seriatim.workers.loader.reader import Weights

FP8 = torch.float8_e4m3fn
# The scales of activations and of the cache that lie beside a layer's weight. We have no use for them.
ACTIVATION_TENSORS = (
    *("input_scale", "input_zero_point", "input_global_scale", "activation_scale"),
    *("output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale", "k_bias", "v_bias"),
)
_SHUFFLED_AT_ONCE = 1 << 15  # Words, which take eight times the room meanwhile.


class Block(NamedTuple):
    """The outputs and inputs that share a scale. None stands for all of them."""

    outputs: int | None
    inputs: int | None

    def grid(self, shape: Shape) -> Shape:
        return -(-shape[0] // (self.outputs or shape[0])), -(-shape[1] // (self.inputs or shape[1]))

    def spellings(self, shape: Shape) -> list[tuple[int, ...]]:
        """The shapes in which its scales are published."""
        height, width = self.grid(shape)
        found: list[tuple[int, ...]] = [(height, width), (height, 1, width, 1)]
        return found + [(height,)] * (width == 1) + [()] * (height == width == 1)


PER_TENSOR = Block(None, None)
PER_CHANNEL = Block(1, None)


def is_block(value: object) -> bool:
    """Whether a config's value is the outputs and inputs of a block that the kernels can take."""
    if not (isinstance(value, list | tuple) and len(value) == 2):
        return False
    return all(type(each) is int and each > 0 for each in value) and value[1] % CODES_PER_WORD == 0


def stored_type(weights: Weights, name: str) -> torch.dtype | None:
    return weights.stored_as(name)[1] if weights.has(name) else None


def fits(weights: Weights, name: str, shape: Shape, block: Block) -> bool:
    return weights.has(name) and weights.stored_as(name)[0] in block.spellings(shape)


def read_grid(
    weights: Weights, name: str, shape: Shape, rows: range, block: Block, dtype: torch.dtype = torch.float32
) -> Tensor:
    """[rows, groups], from one value for each block. The rows may begin and end inside a block."""
    grid = block.grid(shape)
    spelling = weights.stored_as(name)[0] if fits(weights, name, shape, block) else grid
    stored = weights.take(name, spelling, dtype)
    if block.outputs == 1 and spelling:
        return stored[rows.start : rows.stop].reshape(len(rows), grid[1])
    values = stored[()].reshape(grid)
    return values[torch.arange(rows.start, rows.stop, device=values.device) // (block.outputs or shape[0])]


def _without_nan(values: Tensor, name: str) -> Tensor:
    """The bytes of E4M3 floats. The kernels would take its NaN, all ones, for 480."""
    codes = values.view(torch.uint8)
    if not codes.is_meta and (codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F):
        raise StartupError(f"the tensor {name} holds a NaN")
    return codes


def read_fp8(
    weights: Weights, name: str, shape: Shape, rows: range, scale: str, blocks: Sequence[Block]
) -> Quantized:
    """The tensor called `scale` has a factor for each block, of whichever of these sizes fits it."""
    scale = f"{name}.{scale}"
    block = next((each for each in blocks if fits(weights, scale, shape, each)), blocks[0])
    values = weights.take(f"{name}.weight", shape, FP8)[rows.start : rows.stop]
    scales = read_grid(weights, scale, shape, rows, block)
    return Quantized(Encoding.FP8, _without_nan(values, f"{name}.weight"), scales, block.inputs or shape[1])


def read_nvfp4(
    weights: Weights, name: str, shape: Shape, rows: range, codes: str, row_scales: Tensor
) -> Quantized:
    """The tensor called `codes` has two inputs in a byte, the first in its low bits."""
    width, depth = shape
    if depth % NVFP4_GROUP:
        raise StartupError(f"NVFP4 needs a multiple of {NVFP4_GROUP} inputs, and {name} has {depth}")
    own = slice(rows.start, rows.stop)
    pairs = weights.take(f"{name}.{codes}", (width, depth // 2), torch.uint8)[own]
    scales = weights.take(f"{name}.weight_scale", (width, depth // NVFP4_GROUP), FP8)[own]
    scales = _without_nan(scales, f"{name}.weight_scale")
    return Quantized(Encoding.NVFP4, pairs.view(torch.int32), scales, NVFP4_GROUP, None, row_scales.flatten())


def sorted_by_group(matrix: Quantized, weights: Weights, name: str) -> Quantized:
    """With each group's inputs side by side. The tensor called `name` has each input's group."""
    depth = matrix.shape[1]
    plain = torch.arange(depth)
    groups, order = weights.take(name, (depth,), torch.int32)[:].cpu().sort(stable=True)
    if (groups != plain // matrix.group_size).any():
        raise StartupError(f"the tensor {name} does not put {matrix.group_size} inputs in each group")
    if torch.equal(order, plain):
        return matrix
    is_four_bit = matrix.encoding.bits == 4
    codes = _shuffled(matrix.codes, order) if is_four_bit else matrix.codes.index_select(1, order)
    return replace(matrix, codes=codes, order=order.int())


def _shuffled(words: Tensor, order: Tensor) -> Tensor:
    shuffled = torch.zeros(words.shape, dtype=torch.int32)
    step = max(1, _SHUFFLED_AT_ONCE // words.shape[1])
    for source, target in zip(words.split(step), shuffled.split(step), strict=True):
        codes = unpack_codes(source)[:, order]
        for place in range(CODES_PER_WORD):
            target.bitwise_or_(codes[:, place::CODES_PER_WORD] << 4 * place)
    return shuffled


def with_an_order(matrix: Matrix) -> Matrix:
    """Among shuffled experts, one whose inputs happen to be in order needs an order too."""
    if isinstance(matrix, Quantized) and matrix.order is None:
        return replace(matrix, order=torch.arange(matrix.shape[1], dtype=torch.int32))
    return matrix
