"""The gated MLP of a dense layer, and of a shared expert."""

from torch import Tensor

from seriatim.kernels.elementwise import GELU_GATE, SIGMOID_GATE
from seriatim.workers.distributed.sharding import split_evenly
from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.loader import LayerLoader


class GatedMlp:
    """down_proj(silu(gate_proj(x)) * up_proj(x)), from the projections under `name`.

    `gelu` is Gemma's activation, and with `is_joined` both inputs' projections are stored as gate_up_proj.
    """

    def __init__(
        self,
        loader: LayerLoader,
        name: str,
        *,
        bias: bool = False,
        size: int | None = None,
        gelu: bool = False,
        is_joined: bool = False,
    ) -> None:
        inner = size or loader.spec.intermediate_size
        split = split_evenly(inner, loader.num_ranks)
        own = split[loader.rank]
        parts = [(f"{name}.{part}_proj", inner, own) for part in ("gate", "up")]
        if is_joined:
            parts = [
                (f"{name}.gate_up_proj", 2 * inner, range(own.start + i, own.stop + i)) for i in (0, inner)
            ]
        # An adapter adds to the gate before the activation, so those cannot be one kernel.
        may_fuse = not gelu and loader.config.lora is None
        self.gate_up = loader.dense(*parts, biased=bias, is_gated=may_fuse)
        hidden = loader.sharding.hidden
        down = (f"{name}.down_proj", loader.spec.hidden_size, hidden[loader.rank])
        self.down = loader.dense(down, biased=bias, depth=inner)
        self._gelu = gelu
        is_fused = may_fuse and len(self.gate_up.weights) == 1
        self._gate_up = None if is_fused else loader.workspace.buffer("gate and up", 2 * len(own))
        self._activated = loader.workspace.columns("activated", split)
        self._result = loader.workspace.columns("MLP's result", hidden)

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        """[tokens, hidden] to the same."""
        kernels = step.kernels
        activated = step.columns(self._activated)
        result = step.columns(self._result)
        if self._gate_up is None:
            kernels.gated_linear(x, self.gate_up.weights[0], activated.own)
        else:
            self.gate_up(step, x, gate_up := step.rows(self._gate_up))
            if self._gelu:
                half = activated.own.shape[1]
                kernels.elementwise(GELU_GATE, gate_up[:, :half], gate_up[:, half:], activated.own)
            else:
                kernels.silu_and_mul(gate_up, activated.own)
        self.down(step, activated.gather(step.ranks), result.own)
        return result.gather(step.ranks)


class GatedSharedExpert(GatedMlp):
    """Qwen's shared expert, whose output is scaled by the sigmoid of one more projection."""

    def __init__(self, loader: LayerLoader, name: str, *, size: int) -> None:
        super().__init__(loader, name, size=size)
        self.gate = loader.dense((f"{name}_gate", 1, range(1)))
        self._gate = loader.workspace.buffer("shared expert's gate", 1)
        self._gated = loader.workspace.buffer("shared expert's result", loader.spec.hidden_size)

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        self.gate(step, x, gate := step.rows(self._gate))
        step.kernels.elementwise(SIGMOID_GATE, gate, super().__call__(step, x), out := step.rows(self._gated))
        return out
