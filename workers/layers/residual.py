"""The residual stream of one forward pass."""

from typing import NamedTuple, Protocol

from torch import Tensor

from seriatim.kernels.interface import Kernels, Routing


class Norm(Protocol):
    """An RMS norm's weight, as `RmsNorm` has it."""

    weight: Tensor


class ExpertOutputs(NamedTuple):
    """What a token's experts gave, not yet mixed, since one kernel can mix, add and normalise."""

    outputs: Tensor
    routing: Routing
    scratch: Tensor  # [tokens, hidden]


class ResidualStream:
    """[tokens, hidden] in float32. An addition waits for the next norm, so that both are one kernel."""

    def __init__(self, kernels: Kernels, values: Tensor, normed: Tensor, eps: float, gain: float) -> None:
        self._kernels = kernels
        self._values = values
        self._normed = normed
        self._eps = eps
        self._gain = gain
        self._pending: list[Tensor | ExpertOutputs] = []

    def add(self, output: Tensor | ExpertOutputs) -> None:
        """Add a block's output. It is read, and may be overwritten, at the next `normed`."""
        self._pending.append(output)

    def normed(self, norm: Norm) -> Tensor:
        """The stream with all that has been added, through a norm. The next call overwrites it."""
        for earlier in self._pending[:-1]:
            self._add_and_norm(
                earlier, norm, earlier.scratch if isinstance(earlier, ExpertOutputs) else earlier
            )
        self._add_and_norm(self._pending[-1] if self._pending else None, norm, self._normed)
        self._pending.clear()
        return self._normed

    def _add_and_norm(self, output: Tensor | ExpertOutputs | None, norm: Norm, out: Tensor) -> None:
        if isinstance(output, ExpertOutputs):
            self._kernels.mix_and_norm(
                output.outputs, output.routing, self._values, norm.weight, self._eps, out, self._gain
            )
        else:
            self._kernels.add_rms_norm(self._values, output, norm.weight, self._eps, out, self._gain)
