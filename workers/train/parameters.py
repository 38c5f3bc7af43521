"""A module's parameters, offered to the loader as a checkpoint, so that autograd follows the loading."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from seriatim.workers.loader.reader import FLOATS, Index, Stored, WeightReader
from seriatim.workers.train.autograd import rounded


class Trained:
    """One parameter, for a model that is served in `dtype`.

    A matrix is rounded to that when it is packed. Anything else is rounded here.
    """

    def __init__(self, values: Tensor, dtype: torch.dtype) -> None:
        is_matrix = values.dim() > 1 and values.shape[1] > 1
        self._values = values if is_matrix else rounded(values, lambda each: each.to(dtype))
        self.shape = tuple(values.shape)
        self.dtype = dtype

    @cached_property
    def _experts(self) -> tuple[Tensor, ...]:
        """Indexed one by one, each would have a gradient as large as the whole stack."""
        return self._values.unbind()

    def __getitem__(self, index: Index) -> Tensor:
        first, *rest = (index or (slice(None),)) if isinstance(index, tuple) else (index,)
        if isinstance(first, int):
            return self._experts[first][tuple(rest)]
        is_whole = not rest and self.shape and first.indices(self.shape[0]) == (0, self.shape[0], 1)
        return self._values if is_whole or not self.shape else self._values[index]


class ParameterWeights(WeightReader):
    """The checkpoint's tensors, with the trained ones in place of those that it stores."""

    tensors: Mapping[str, Tensor]

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Stored:
        stored = super().take(name, shape, dtype)
        is_trained = name in self.tensors and stored.dtype in FLOATS
        return Trained(self.tensors[name], stored.dtype) if is_trained else stored
