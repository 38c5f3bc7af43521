"""RMS normalisation."""

import torch
from torch import Tensor

from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.loader import LayerLoader


class RmsNorm:
    """A norm over the hidden size.

    For the residual stream's, use `step.residual.normed(norm)`, which is fused.
    """

    def __init__(self, loader: LayerLoader, name: str) -> None:
        self.weight = loader.vector(f"{name}.weight", loader.spec.hidden_size)
        self._eps = loader.spec.rms_norm_eps

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        """Normalise a block's output in place."""
        step.kernels.add_rms_norm(x.to(torch.float32, copy=True), None, self.weight, self._eps, x)
        return x
