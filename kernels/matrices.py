"""Weight matrices: on their way from a checkpoint, and as a back end has packed them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Protocol

import torch
from torch import Tensor

CODES_PER_WORD = 8
MXFP4_GROUP = 32
NVFP4_GROUP = 16
ZERO_POINT_MASK = 15
BYTE_MASK = 255
_CHUNK_ELEMENTS = 1 << 20


class Rows(Protocol):
    """An [out, in] matrix of floats that is read only as it is sliced. A tensor is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def __getitem__(self, rows: slice, /) -> Tensor: ...


@dataclass(frozen=True)
class AlternatedRows:
    """A matrix's rows, taken from its two halves in turn. Slices start at an even row."""

    halves: Rows

    @property
    def shape(self) -> tuple[int, ...]:
        return self.halves.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.halves.dtype

    def __getitem__(self, rows: slice, /) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        parts = [self.halves[half + start // 2 : half + stop // 2] for half in (0, self.shape[0] // 2)]
        return torch.stack(parts, 1).flatten(0, 1)


def in_chunks(matrix: Rows, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
    """Each first row and the rows from it, so that a large matrix is never in memory twice."""
    step = max(1, _CHUNK_ELEMENTS // matrix.shape[1] // multiple) * multiple
    for start in range(0, matrix.shape[0], step):
        yield start, matrix[start : start + step]


class Encoding(Enum):
    """What a code and its group's scale stand for."""

    INT4 = "int4"  # (code - zero point) * scale, with both in an int32 that `int4_scales` makes.
    GPTQ_INT4 = "gptq int4"  # The same, but a CPU scales each weight, and not the sums of a group.
    MXFP4 = "mxfp4"  # An E2M1 float times 2 ** (scale - 127), from a uint8 scale.
    NVFP4 = "nvfp4"  # An E2M1 float times the byte of an E4M3 scale, times the row's scale.
    FP8 = "fp8"  # An E4M3 float that is not NaN, times a float32 scale.
    INT8 = "int8"  # A signed byte times a float32 scale.
    ASYMMETRIC_INT8 = "asymmetric int8"  # (signed byte - zero point) * scale, as `int8_scales` makes them.

    @property
    def bits(self) -> int:
        return 8 if self in (Encoding.FP8, Encoding.INT8, Encoding.ASYMMETRIC_INT8) else 4


@dataclass(frozen=True)
class Quantized:
    """An [out, in] matrix of codes, with a scale for each group of an output's inputs."""

    encoding: Encoding
    # Four bits are [out, in / 8] int32 words, with the first input lowest. Eight are [out, in] uint8.
    codes: Tensor
    scales: Tensor  # [out, groups]; the last group may be short
    group_size: int  # A multiple of 8, or all the inputs.
    order: Tensor | None = None  # [in]: the input that each place holds, if they are shuffled
    row_scales: Tensor | None = None  # [out], float32: one more factor, which NVFP4 has

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (CODES_PER_WORD if self.encoding.bits == 4 else 1)

    @property
    def by_output(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output."""
        tensors = {"codes": self.codes, "scales": self.scales, "row_scales": self.row_scales}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        """Some of its outputs, by a slice or by their indices."""
        selected: dict[str, Any] = {name: _select(tensor, rows) for name, tensor in self.by_output.items()}
        return replace(self, **selected)


def _select(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    """Indexing by a tensor would copy a byte at a time, and take twenty times as long."""
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows.to(tensor.device))


Matrix = Rows | Quantized


def storage_of(matrix: Matrix) -> tuple[Encoding, int] | None:
    """What matrices must share in order to be held as one."""
    return (matrix.encoding, matrix.group_size) if isinstance(matrix, Quantized) else None


def stored_alike(experts: Iterable[tuple[Matrix, Tensor | None]]) -> Iterator[tuple[Matrix, Tensor | None]]:
    """The same weights and biases, with a ValueError at the first whose codes mean something else."""
    seen = set()
    for expert in experts:
        seen.add(storage_of(expert[0]))
        if len(seen) > 1:
            raise ValueError("the experts of one layer are not all stored in the same way")
        yield expert


def int4_scales(scales: Tensor, zero_points: Tensor) -> Tensor:
    """Each scale's float32 bits, with the zero point in the lowest four, which a 16-bit scale leaves free."""
    return scales.float().view(torch.int32) & ~ZERO_POINT_MASK | zero_points


def int8_scales(scales: Tensor, zero_points: Tensor) -> Tensor:
    """The same, with a signed zero point in the lowest byte."""
    return scales.float().view(torch.int32) & ~BYTE_MASK | zero_points.int() & BYTE_MASK


def unpack_codes(words: Tensor, bits: int = 4) -> Tensor:
    """[..., n] words to [..., 32 n / bits] unsigned codes."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


@dataclass(frozen=True)
class Linear:
    """A weight matrix in the layout of the back end that packed it.

    For a layer's experts, every tensor has one more dimension in front.
    """

    packed: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    # These are set for quantised weights, and mean what they do in `Quantized`.
    scales: Tensor | None = None
    group_size: int = 0
    order: Tensor | None = None
    encoding: Encoding | None = None
    row_scales: Tensor | None = None
    widens_in_pairs: bool = False  # Only the Triton kernels do.
    # These are set for bfloat16 weights that a CPU has compressed. All of a layer's experts share `escapes`.
    headers: Tensor | None = None
    escapes: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
