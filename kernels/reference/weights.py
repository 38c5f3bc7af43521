"""Every weight format, widened in plain torch."""

import torch
from torch import Tensor

from seriatim.kernels.matrices import ZERO_POINT_MASK, FourBit, Linear, Matrix, unpack_codes

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def widen(weight: Linear) -> Tensor:
    """[..., out, in] in float32."""
    if weight.scales is None:
        return weight.packed.float()
    codes = unpack_codes(weight.packed)
    scales = weight.scales[..., torch.arange(weight.in_features) // weight.group_size]
    if weight.is_mxfp4:
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])[codes] * (scales - 127.0).exp2()
    else:
        values = (codes - (scales & ZERO_POINT_MASK)) * (scales & ~ZERO_POINT_MASK).view(torch.float32)
    if weight.order is None:
        return values
    return values.scatter(-1, weight.order[..., None, :].long().expand_as(values), values)


def pack(weight: Matrix, bias: Tensor | None = None) -> Linear:
    if isinstance(weight, FourBit):
        return Linear(
            weight.words,
            bias,
            *weight.shape,
            weight.scales,
            weight.group_size,
            weight.order,
            weight.is_mxfp4,
        )
    return Linear(weight[:], bias, weight.shape[0], weight.shape[1])
