"""`--quantization fp8`: a checkpoint of floats, rounded to FP8 as it is read.

Each output has a scale of its own, so a rank needs only its own rows, and no layout changes a code. Every
step is a maximum or one correctly rounded operation, so no CPU does either.
"""

import ctypes
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from seriatim.kernels.matrices import Encoding, Matrix, Quantized, Rows, in_chunks
from seriatim.workers.config.values import Config
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape
from seriatim.workers.loader.quantization.stored import FP8
from seriatim.workers.loader.reader import Stored, Weights

_LARGEST = torch.finfo(FP8).max
_SMALLEST_SCALE = 2.0**-64  # For an output whose weights are all zero.
# The output layer and what routes or gates tokens are left alone. One of these is a part of their names.
_KEPT = frozenset({"lm_head", "gate", "router", "shared_expert_gate"})


@dataclass(frozen=True)
class _SomeRows:
    stored: Stored
    rows: range

    @property
    def shape(self) -> Shape:
        return len(self.rows), self.stored.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def __getitem__(self, wanted: slice) -> Tensor:
        rows = self.rows[wanted]
        return self.stored[rows.start : rows.stop]


def _return_free_memory() -> None:
    """glibc would keep the gaps that rounding earlier layers has left in its heap, about 100 MB of them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def is_rounded(layer: str) -> bool:
    return _KEPT.isdisjoint(layer.split("."))


def to_fp8(matrix: Rows, name: str) -> Quantized:
    """Each output's largest weight becomes E4M3's largest number, and the others round to the nearest."""
    _return_free_memory()
    codes = torch.empty(matrix.shape, dtype=FP8)
    scales = torch.empty(matrix.shape[0], 1)
    for first, rows in in_chunks(matrix):
        own = slice(first, first + len(rows))
        values = rows.to("cpu", torch.float32, copy=True)
        largest = torch.maximum(values.amax(1, keepdim=True), -values.amin(1, keepdim=True))
        scales[own] = (largest / _LARGEST).clamp(min=_SMALLEST_SCALE)
        codes[own] = values.div_(scales[own]).clamp_(-_LARGEST, _LARGEST)
    if not scales.isfinite().all():
        raise StartupError(f"--quantization fp8 cannot round {name}, which has a weight that is not finite")
    return Quantized(Encoding.FP8, codes.view(torch.uint8), scales, matrix.shape[1])


@dataclass(frozen=True)
class Fp8OnLoad(QuantizationMethod):
    """Eight-bit floats that are made here."""

    method: ClassVar[str] = "fp8"

    scaled_by: str

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls("output")

    @property
    def bits_per_weight(self) -> float:
        return 8

    def read_linear(self, weights: Weights, name: str, shape: Shape, rows: range) -> Matrix | None:
        if not is_rounded(name):
            return None
        return to_fp8(_SomeRows(weights.take(f"{name}.weight", shape), rows), name)

    def as_expert(self, matrix: Matrix) -> Matrix:
        return matrix if isinstance(matrix, Quantized) else to_fp8(matrix, "an expert")
