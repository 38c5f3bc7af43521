"""Gated activations, for the kernel that does nothing else and for the matmuls that end in one."""

import triton
import triton.language as tl


@triton.jit
def silu_mul(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate = gate.to(tl.float32)
    return gate / (1.0 + tl.exp(-gate)) * up.to(tl.float32)


@triton.jit
def _gate_and_up(total: tl.tensor) -> tl.tensor:
    return tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))


@triton.jit
def silu_of_pairs(total: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Columns alternate between gate and up. They are first rounded, as if they had been stored."""
    gate, up = _gate_and_up(total)
    return silu_mul(gate.to(dtype), up.to(dtype))


@triton.jit
def clamped_of_pairs(total: tl.tensor, gain: float, limit: float, shift: float) -> tl.tensor:
    """An expert's `SwiGLU`, on unrounded columns that alternate in the same way."""
    gate, up = _gate_and_up(total)
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate / (1.0 + tl.exp(-gain * gate)) * (up + shift)
