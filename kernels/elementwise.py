"""Operations on each element alone. They take strided views, so they also move columns about."""

import math
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor


class Kind(IntEnum):
    """What is made of the operands a and b."""

    SCALE = 0  # a * gain
    ADD = 1  # a + b * gain
    MULTIPLY = 2  # a * b
    SIGMOID = 3  # sigmoid(a) * b
    GLU = 4  # `SwiGLU` of the gate a and of b, with g + cubic * g^3 inside the sigmoid
    SOFTCAP = 5  # tanh(a / limit) * limit


@dataclass(frozen=True)
class Elementwise:
    """One such operation, with its constants."""

    kind: Kind
    gain: float = 1.0
    limit: float = math.inf
    shift: float = 0.0
    cubic: float = 0.0

    @property
    def numbers(self) -> tuple[float, ...]:
        return tuple(map(float, (self.gain, self.limit, self.shift, self.cubic)))


COPY = Elementwise(Kind.SCALE)
ADD = Elementwise(Kind.ADD)
MULTIPLY = Elementwise(Kind.MULTIPLY)
SIGMOID_GATE = Elementwise(Kind.SIGMOID)
SILU_GATE = Elementwise(Kind.GLU)
GELU_GATE = Elementwise(Kind.GLU, gain=2 * math.sqrt(2 / math.pi), cubic=0.044715)  # The tanh form.


def in_groups(out: Tensor, *operands: Tensor) -> list[Tensor]:
    """All of them as [rows, groups, width]. An operand is broadcast to the output's shape."""
    if out.dim() not in (2, 3) or (out.stride(-1) != 1 and out.shape[-1] > 1):
        raise ValueError(f"an output needs 2 or 3 dimensions, and the last contiguous, not {out.stride()}")
    views = [out, *(each.expand(out.shape) for each in operands)]
    return [each[:, None] if each.dim() == 2 else each for each in views]
