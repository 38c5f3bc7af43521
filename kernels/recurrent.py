"""The weights and state of a Gated DeltaNet layer.

Prefill and decode both take the recurrence one token at a time, in float32, so they have the same bits.
"""

from dataclasses import dataclass

from torch import Tensor

NO_SLOT = -1
L2_NORM_EPS = 1e-6


@dataclass(frozen=True)
class DeltaWeights:
    """All in float32."""

    conv: Tensor  # [taps, channels], the last for the token itself. Channels are q | k | v.
    log_rates: Tensor  # [value heads], A_log
    step_bias: Tensor  # [value heads], dt_bias


@dataclass(frozen=True)
class RecurrentState:
    """One layer's states, in float32. A slot holds all that the layer knows of a sequence at one position."""

    inputs: Tensor  # [slots, taps - 1, channels]: the convolution's latest
    matrices: Tensor  # [slots, value heads, key size, value size]

    @property
    def num_key_heads(self) -> int:
        _, heads, key_size, value_size = self.matrices.shape
        return (self.inputs.shape[2] - heads * value_size) // (2 * key_size)
