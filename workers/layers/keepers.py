"""Other things to do with weights as they are read: only check them, or write them over those in use."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from seriatim.kernels.matrices import Linear
from seriatim.workers.layers.loader import Keeper
from seriatim.workers.loader.projections import Projection


class Checker(Keeper):
    """Keeps nothing and leaves the device alone, so it finds a fault in weights at no cost in memory."""

    def linear(self, projection: Projection, is_gated: bool) -> Linear:
        return Linear(torch.empty(0), None, projection.weight.shape[0], projection.weight.shape[1])

    def stack(self, projections: Iterable[Projection], count: int) -> Linear:
        return [self.linear(each, False) for each in projections][-1]

    def tensor(self, values: Tensor) -> Tensor:
        return values


class Overwriter(Keeper):
    """Writes each weight over the same one of an earlier load, so that CUDA graphs stay valid.

    A weight may not fit, as when an output layer is no longer tied.
    """

    def __init__(self, earlier: Keeper) -> None:
        super().__init__(earlier.kernels)
        self._earlier = (earlier.linears, earlier.stacks, earlier.tensors)
        self._has_misfit = False

    def finish(self) -> bool:
        """Let go of the earlier load. Returns whether every weight is where it was."""
        fits = not self._has_misfit and len(self.linears) == len(self._earlier[0])
        self._earlier = ([], [], [])
        return fits

    def linear(self, projection: Projection, is_gated: bool) -> Linear:
        super().linear(projection, is_gated)
        return self._overwrite(self.linears, self._earlier[0])

    def stack(self, projections: Iterable[Projection], count: int) -> Linear:
        super().stack(projections, count)
        return self._overwrite(self.stacks, self._earlier[1])

    def tensor(self, values: Tensor) -> Tensor:
        self.tensors.append(self._earlier[2][len(self.tensors)].copy_(values))
        return self.tensors[-1]

    def _overwrite(self, own: list[Linear], earlier: list[Linear]) -> Linear:
        new = own[-1]
        if len(own) > len(earlier) or _form(old := earlier[len(own) - 1]) != _form(new):
            self._has_misfit = True
            return new
        for name, tensor in old.tensors.items():
            tensor.copy_(getattr(new, name))
        own[-1] = old
        return old


def _form(weight: Linear) -> Linear:
    return replace(weight, **{name: (each.shape, each.dtype) for name, each in weight.tensors.items()})  # type: ignore[arg-type]
