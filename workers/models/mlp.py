"""The gated MLP of a dense layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from seriatim.kernels.interface import Kernels
from seriatim.workers.collectives import Communicator
from seriatim.workers.models.activations import ColumnBuffer, Columns
from seriatim.workers.models.parameters import Fused, Mlp
from seriatim.workers.sharding import Sharding


def project(kernels: Kernels, x: Tensor, parts: Fused, out: Tensor) -> None:
    if len(parts) == 1:
        kernels.linear(x, parts[0], out)
        return
    for part, columns in zip(parts, out.split([part.out_features for part in parts], 1), strict=True):
        kernels.linear(x, part, own := torch.empty(columns.shape, dtype=out.dtype, device=kernels.device))
        columns.copy_(own)


class MlpBlock:
    def __init__(self, sharding: Sharding, rank: int, max_rows: int, kernels: Kernels) -> None:
        self._kernels, dtype, device = kernels, kernels.activation_dtype, kernels.device
        self._gate_up = torch.empty(
            max_rows, 2 * len(sharding.intermediate[rank]), dtype=dtype, device=device
        )
        self._activated = ColumnBuffer(sharding.intermediate, rank, max_rows, dtype, device)

    def for_pass(self, x: Tensor, delta: Columns, ranks: Communicator) -> Callable[[Mlp], Tensor]:
        """What gives each layer's whole output from what is then in x."""
        kernels, gate_up, activated = self._kernels, self._gate_up[: len(x)], self._activated.rows(len(x))

        def run(mlp: Mlp) -> Tensor:
            project(kernels, x, mlp.gate_up, gate_up)
            kernels.silu_and_mul(gate_up, activated.own)
            kernels.linear(activated.gather(ranks), mlp.down, delta.own)
            return delta.gather(ranks)

        return run
