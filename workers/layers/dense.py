"""Linear layers of one input, with their outputs side by side and any adapters added."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from seriatim.kernels.elementwise import COPY
from seriatim.kernels.lora import Lora
from seriatim.kernels.matrices import Linear
from seriatim.workers.layers.context import ForwardContext


class Part(NamedTuple):
    """Some outputs of a linear layer."""

    name: str
    width: int  # All of its outputs.
    own: range


class LoraSite(NamedTuple):
    """Where adapters go: the parts of a `Dense`, or one projection of a layer's experts."""

    lora: Lora
    parts: tuple[Part, ...]
    experts: range | None = None  # Those that this rank holds. The part then has the layer's name.
    num_experts: int = 0
    is_gated: bool = False
    alternates: bool = False  # Whether the checkpoint's own stack alternates gates and ups.


@dataclass(frozen=True)
class Dense:
    """They are a single weight wherever they can be fused. Otherwise each has a buffer of its own."""

    weights: tuple[Linear, ...]
    buffers: tuple[Tensor, ...]
    lora: Lora | None

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        kernels = step.kernels
        if not self.buffers:
            kernels.linear(x, self.weights[0], out)
        end = 0
        for weight, buffer in zip(self.weights, self.buffers, strict=False):
            kernels.linear(x, weight, own := step.rows(buffer))
            kernels.elementwise(COPY, own, None, out[:, end : (end := end + weight.out_features)])
        if self.lora and step.adapters:
            kernels.add_lora(x, self.lora, step.adapters.groups, out)
