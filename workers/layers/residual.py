"""The residual stream of one forward pass."""

from typing import NamedTuple, Protocol

from torch import Tensor

from seriatim.kernels.elementwise import MULTIPLY, Elementwise, Kind
from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.interface import Kernels, Routing


class Norm(Protocol):
    """An RMS norm's weight, as `RmsNorm` has it."""

    weight: Tensor


class ExpertOutputs(NamedTuple):
    """What a token's experts gave, not yet mixed, since one kernel can mix, add and normalise."""

    outputs: Tensor
    routing: Routing
    scratch: Tensor  # [tokens, hidden]


def mixed(kernels: Kernels, output: Tensor | ExpertOutputs) -> Tensor:
    if isinstance(output, Tensor):
        return output
    kernels.mix_experts(output.outputs, output.routing, range(EXPERT_RANGES), output.scratch)
    return output.scratch


class ResidualStream:
    """[tokens, hidden] in float32. An addition waits for the next norm, so that both are one kernel.

    It is kept divided by the embedding's gain, which a norm sees only in its epsilon.
    """

    def __init__(
        self,
        kernels: Kernels,
        values: Tensor,
        normed: Tensor,
        eps: float,
        gain: float,
        embedding_gain: float = 1.0,
    ) -> None:
        self.values = values
        self._kernels = kernels
        self._normed = normed
        self._eps = eps / embedding_gain**2
        self._gain = gain / embedding_gain
        self._embedding_gain = embedding_gain
        self._pending: Tensor | ExpertOutputs | None = None

    def add(self, output: Tensor | ExpertOutputs) -> None:
        """Add a block's output. It is read, and may be overwritten, at the stream's next use."""
        self.flush()
        self._pending = output

    def flush(self) -> None:
        """Make the addition that waits. It has the same bits as in a norm's kernel."""
        if self._pending is not None:
            self._update(Elementwise(Kind.ADD, self._gain), mixed(self._kernels, self._pending))
            self._pending = None

    def scale(self, factor: Tensor) -> None:
        self.flush()
        self._update(MULTIPLY, factor)

    def plain(self, gain: float = 1.0) -> Tensor:
        """The stream with all that has been added, and no norm. The next call overwrites it."""
        self.flush()
        out = self._output()
        self._kernels.elementwise(
            Elementwise(Kind.SCALE, self._embedding_gain * gain), self.values, None, out
        )
        return out

    def normed(self, norm: Norm) -> Tensor:
        """The same, through a norm."""
        pending, self._pending = self._pending, None
        out = self._normed
        if isinstance(pending, ExpertOutputs):
            outputs, routing, _ = pending
            self._kernels.mix_and_norm(outputs, routing, self.values, norm.weight, self._eps, out, self._gain)
        else:
            self._kernels.add_rms_norm(self.values, pending, norm.weight, self._eps, out, self._gain)
        return out

    def _update(self, operation: Elementwise, operand: Tensor) -> None:
        self._kernels.elementwise(operation, self.values, operand, self.values)

    def _output(self) -> Tensor:
        return self._normed
