"""One projection of all a layer's experts in one tensor, quantised or not."""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from seriatim.kernels.matrices import Matrix
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape
from seriatim.workers.loader.reader import Index, Stored, Weights

_LAYER = "a stacked expert"


@dataclass(frozen=True)
class _Part:
    """One expert's part of a stacked tensor."""

    stack: Stored
    expert: int
    is_transposed: bool
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.stack.dtype

    def __getitem__(self, index: Index) -> Tensor:
        indices = index if isinstance(index, tuple) else (index,)
        if not self.is_transposed:
            return self.stack[(self.expert, *indices)]
        rows, columns = (*indices, slice(None), slice(None))[:2]
        return self.stack[self.expert, columns, rows].T.contiguous()


@dataclass(frozen=True)
class _OneExpert:
    """As much of `Weights` as a method needs to read one expert, as if it were a linear layer of its own."""

    weights: Weights
    name: str
    count: int
    is_transposed: bool
    expert: int = 0

    def _stacked(self, name: str) -> str:
        """A stack's scales have its name and their own ending, as in down_proj_scale_inv."""
        return name.replace(f"{_LAYER}.weight", self.name)

    def _flips(self, shape: tuple[int, ...]) -> bool:
        return self.is_transposed and len(shape) == 2

    def has(self, name: str) -> bool:
        return self.weights.has(self._stacked(name))

    def stored_as(self, name: str) -> tuple[tuple[int, ...], torch.dtype | None]:
        shape, dtype = self.weights.stored_as(self._stacked(name))
        return shape[:0:-1] if self._flips(shape[1:]) else shape[1:], dtype

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Stored:
        whole = (self.count, *(shape[::-1] if self._flips(shape) else shape))
        stack = self.weights.take(self._stacked(name), whole, dtype)
        return _Part(stack, self.expert, self._flips(shape), shape)


class ExpertStack:
    """The tensor called `name`, which is [experts, out, in] or else [experts, in, out], with its scales."""

    def __init__(
        self,
        weights: Weights,
        method: QuantizationMethod | None,
        name: str,
        count: int,
        shape: Shape,
        is_transposed: bool = False,
    ) -> None:
        self._first = _OneExpert(weights, name, count, is_transposed)
        self._method = method
        self._shape = shape
        if method is None:  # So that a wrong shape is found before any expert is read.
            self._first.take(f"{_LAYER}.weight", shape)
        layer = name.removesuffix(".weight")
        for tensor in method.unused_tensors if method else ():
            for separator in "._":
                weights.ignore(f"{layer}{separator}{tensor}")

    def read(self, expert: int, rows: range) -> Matrix:
        own = replace(self._first, expert=expert)
        method = self._method
        if (
            method
            and (matrix := method.read_linear(cast(Weights, own), _LAYER, self._shape, rows)) is not None
        ):
            return method.as_expert(matrix)
        return own.take(f"{_LAYER}.weight", self._shape)[rows.start : rows.stop]
