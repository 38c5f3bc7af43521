"""Weight matrices: on their way from a checkpoint, and as a back end has packed them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

CODES_PER_WORD = 8
MXFP4_GROUP = 32
ZERO_POINT_MASK = 15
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


class Quantized(ABC):
    """An [out, in] matrix of codes and scales."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        """Some of its outputs, by a slice or by their indices."""


@dataclass(frozen=True)
class FourBit(Quantized):
    """Codes of four bits, with a scale for each group of inputs.

    Int4 has int32 scales, made by `int4_scales`, and a weight is (code - zero point) * scale.
    MXFP4 has uint8 scales, and a weight is the code read as an E2M1 float, times 2 ** (scale - 127).
    """

    words: Tensor  # [out, in / 8], int32, with the first input in the lowest bits
    scales: Tensor  # [out, groups]; the last group may be short
    group_size: int  # A multiple of 8.
    order: Tensor | None = None  # [in]: the input that each place holds, if they are shuffled
    is_mxfp4: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.words.shape[1] * CODES_PER_WORD

    def __getitem__(self, rows: slice | Tensor) -> "FourBit":
        return replace(self, words=self.words[rows], scales=self.scales[rows])


Matrix = Rows | Quantized


def int4_scales(scales: Tensor, zero_points: Tensor) -> Tensor:
    """Each scale's float32 bits, with the zero point in the lowest four, which a 16-bit scale leaves free."""
    return scales.float().view(torch.int32) & ~ZERO_POINT_MASK | zero_points


def unpack_codes(words: Tensor) -> Tensor:
    """[..., n] words to [..., 8 n] codes."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).flatten(-2)


@dataclass(frozen=True)
class Linear:
    """A weight matrix in the layout of the back end that packed it.

    For a layer's experts, every tensor has one more dimension in front.
    """

    packed: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    # These are set for four-bit weights, and mean what they do in `FourBit`.
    scales: Tensor | None = None
    group_size: int = 0
    order: Tensor | None = None
    is_mxfp4: bool = False
    widens_in_pairs: bool = False  # Only the Triton kernels do.
    # These are set for bfloat16 weights that a CPU has compressed. All of a layer's experts share `escapes`.
    headers: Tensor | None = None
    escapes: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
