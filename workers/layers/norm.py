"""RMS normalisation."""

from torch import Tensor

from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.loader import LayerLoader
from seriatim.workers.layers.residual import ExpertOutputs, mixed


class RmsNorm:
    """A norm over the hidden size, or over `size`.

    Gemma 3 and Qwen3.5 store its weight less an `offset` of 1.

    For the residual stream's, use `step.residual.normed(norm)`, which is fused.
    """

    def __init__(
        self,
        loader: LayerLoader,
        name: str,
        *,
        offset: float = 0,
        size: int | None = None,
        eps: float | None = None,
    ) -> None:
        size = size or loader.spec.hidden_size
        self.weight = loader.vector(f"{name}.weight", size, offset=offset)
        self.eps = eps or loader.spec.rms_norm_eps
        self._workspace = loader.workspace
        self._role = name.rpartition(".")[2]

    def __call__(self, step: ForwardContext, x: Tensor | ExpertOutputs) -> Tensor:
        """Normalise a block's output. The same norm of another layer overwrites the result."""
        out = step.rows(self._workspace.buffer(self._role, len(self.weight)))
        step.kernels.rms_norm(mixed(step.kernels, x), self.weight, self.eps, out)
        return out
