"""Every weight format, widened in plain torch."""

import torch
from torch import Tensor

from seriatim.kernels.matrices import (
    BYTE_MASK,
    ZERO_POINT_MASK,
    Encoding,
    Linear,
    Matrix,
    Quantized,
    unpack_codes,
)

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _e2m1(words: Tensor) -> Tensor:
    return torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=words.device)[unpack_codes(words)]


def _e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _dequantized(weight: Linear, scales: Tensor) -> Tensor:
    """From a scale for every code."""
    codes = weight.packed
    match weight.encoding:
        case Encoding.INT4 | Encoding.GPTQ_INT4:
            zero_points = scales & ZERO_POINT_MASK
            return (unpack_codes(codes) - zero_points) * (scales & ~ZERO_POINT_MASK).view(torch.float32)
        case Encoding.MXFP4:
            return _e2m1(codes) * (scales - 127.0).exp2()
        case Encoding.NVFP4 if weight.row_scales is not None:
            return _e2m1(codes) * _e4m3(scales) * weight.row_scales[..., None]
        case Encoding.FP8:
            return _e4m3(codes) * scales
        case Encoding.INT8:
            return codes.view(torch.int8) * scales
        case Encoding.ASYMMETRIC_INT8:
            zero_points = scales << 24 >> 24
            return (codes.view(torch.int8) - zero_points) * (scales & ~BYTE_MASK).view(torch.float32)
    raise ValueError(f"a weight in {weight.encoding} cannot be widened from {', '.join(weight.tensors)}")


def widen(weight: Linear) -> Tensor:
    """[..., out, in] in float32."""
    if weight.scales is None:
        return weight.packed.float()
    groups = torch.arange(weight.in_features, device=weight.scales.device) // weight.group_size
    values = _dequantized(weight, weight.scales[..., groups])
    if weight.order is None:
        return values
    return values.scatter(-1, weight.order[..., None, :].long().expand_as(values), values)


def pack(weight: Matrix, bias: Tensor | None = None) -> Linear:
    if isinstance(weight, Quantized):
        return Linear(
            weight.codes,
            bias,
            *weight.shape,
            weight.scales,
            weight.group_size,
            weight.order,
            weight.encoding,
            weight.row_scales,
        )
    return Linear(weight[:], bias, weight.shape[0], weight.shape[1])
