"""The gated MLP of a dense layer."""

from torch import Tensor

from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.loader import LayerLoader, project


class GatedMlp:
    """down_proj(silu(gate_proj(x)) * up_proj(x)), from the projections under `name`."""

    def __init__(self, loader: LayerLoader, name: str, *, bias: bool = False) -> None:
        hidden = loader.spec.hidden_size
        inner = loader.spec.intermediate_size
        sharding = loader.sharding
        own = sharding.intermediate[loader.rank]
        self.gate_up = loader.fused(
            (f"{name}.gate_proj", inner, own), (f"{name}.up_proj", inner, own), biased=bias, is_gated=True
        )
        self.down = loader.linear(f"{name}.down_proj", (hidden, inner), sharding.hidden[loader.rank], bias)
        self._activated = loader.workspace.columns("activated", sharding.intermediate)
        self._result = loader.workspace.columns("MLP's result", sharding.hidden)

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        """[tokens, hidden] to the same."""
        kernels = step.kernels
        activated = step.columns(self._activated)
        result = step.columns(self._result)
        if len(self.gate_up) == 1:
            kernels.gated_linear(x, self.gate_up[0], activated.own)
        else:
            gate_up = x.new_empty(len(x), 2 * activated.own.shape[1])
            project(kernels, x, self.gate_up, gate_up)
            kernels.silu_and_mul(gate_up, activated.own)
        kernels.linear(activated.gather(step.ranks), self.down, result.own)
        return result.gather(step.ranks)
