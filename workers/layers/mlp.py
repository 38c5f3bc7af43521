"""The gated MLP of a dense layer."""

import torch
from torch import Tensor

from seriatim.kernels.interface import Kernels
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.distributed.sharding import Sharding
from seriatim.workers.layers.buffers import ColumnBuffer, Columns
from seriatim.workers.layers.residual import FeedForward, ResidualStream
from seriatim.workers.models.parameters import Fused, Mlp


def project(kernels: Kernels, x: Tensor, parts: Fused, out: Tensor) -> None:
    if len(parts) == 1:
        kernels.linear(x, parts[0], out)
        return
    for part, columns in zip(parts, out.split([part.out_features for part in parts], 1), strict=True):
        kernels.linear(x, part, own := torch.empty(columns.shape, dtype=out.dtype, device=kernels.device))
        columns.copy_(own)


class MlpBlock:
    def __init__(self, sharding: Sharding, rank: int, max_rows: int, kernels: Kernels) -> None:
        self._kernels = kernels
        dtype = kernels.activation_dtype
        self._activated = ColumnBuffer(sharding.intermediate, rank, max_rows, dtype, kernels.device)

    def for_pass(self, stream: ResidualStream, delta: Columns, ranks: Communicator) -> FeedForward[Mlp]:
        kernels, x = self._kernels, stream.normed
        activated = self._activated.rows(len(x))

        def run(mlp: Mlp, next_norm: Tensor) -> None:
            if len(mlp.gate_up) == 1:
                kernels.gated_linear(x, mlp.gate_up[0], activated.own)
            else:
                gate_up = x.new_empty(len(x), 2 * activated.own.shape[1])
                project(kernels, x, mlp.gate_up, gate_up)
                kernels.silu_and_mul(gate_up, activated.own)
            kernels.linear(activated.gather(ranks), mlp.down, delta.own)
            stream.add(delta.gather(ranks), next_norm)

        return run
