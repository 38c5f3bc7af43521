"""The residual stream of one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from torch import Tensor

from seriatim.kernels.interface import Kernels, Routing

_Weights = TypeVar("_Weights")
# Given a layer's weights and the next norm's, it computes the block and adds the result to the stream.
FeedForward: TypeAlias = Callable[[_Weights, Tensor], None]


@dataclass(frozen=True)
class ResidualStream:
    """One kernel adds a block's output to `residual`, and writes the next block's input to `normed`."""

    kernels: Kernels
    residual: Tensor
    normed: Tensor
    eps: float
    gain: float

    def add(self, output: Tensor | None, norm: Tensor) -> None:
        self.kernels.add_rms_norm(self.residual, output, norm, self.eps, self.normed, self.gain)

    def add_mix(self, outputs: Tensor, routing: Routing, norm: Tensor) -> None:
        """From the outputs of all of a layer's experts."""
        self.kernels.mix_and_norm(outputs, routing, self.residual, norm, self.eps, self.normed, self.gain)
