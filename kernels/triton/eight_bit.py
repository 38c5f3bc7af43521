"""Eight-bit weights on a GPU: their layout, and how a kernel widens them.

A tile of 64 inputs is stored as 32 int16s an output, each with a code from both halves of the tile. They are
widened as four-bit codes are, by their bits, so a GPU needs no FP8 type and no eight-bit tensor cores.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from seriatim.kernels.matrices import BYTE_MASK, Encoding, Quantized
from seriatim.kernels.triton.four_bit import BOTH_HALVES, PACKED_TILE, QUARTER, e4m3_on_top

_ZERO_POINT = tl.constexpr(BYTE_MASK)


def with_row_scales(weight: Quantized) -> Quantized:
    """An output's only scale is applied to its sum instead. Its weights then widen with no rounding."""
    depth = weight.shape[1]
    if weight.group_size < depth or weight.encoding is Encoding.ASYMMETRIC_INT8:
        return weight
    padded = depth + -depth % PACKED_TILE.value
    return replace(
        weight, scales=torch.ones_like(weight.scales), group_size=padded, row_scales=weight.scales[:, 0]
    )


def pack(weight: Quantized, device: torch.device) -> tuple[Tensor, Tensor]:
    """Codes as [tiles, out, 32], and the bits of the scales as [groups, out]."""
    codes = pad(weight.codes.to(device), (0, -weight.shape[1] % PACKED_TILE.value))
    pairs = codes.unflatten(1, (-1, 2, QUARTER.value)).permute(1, 0, 3, 2).contiguous()
    return pairs.view(torch.int16).squeeze(-1), weight.scales.to(device).view(torch.int32).T.contiguous()


@triton.constexpr_function
def _fp8_ptx(half: int, is_bfloat16: bool) -> str:
    """From codes and scales. A code's bits in a wider float are a power of two too small, which is exact."""
    kind, gap, gain = ("bf16x2", 4, 0x7B80) if is_bfloat16 else ("f16x2", 1, 0x5C00)
    return f"""{{
    .reg .b32 sign, value, gain, zero;
    shl.b32 sign, $1, {8 - 8 * half};
    shr.b32 value, sign, {gap};
    and.b32 sign, sign, {0x8000 * BOTH_HALVES};
    lop3.b32 value, value, {(0x7F00 >> gap) * BOTH_HALVES}, sign, 0xEA;
    mov.b32 gain, {gain * BOTH_HALVES};
    mov.b32 zero, {0x8000 * BOTH_HALVES};
    fma.rn.{kind} value, value, gain, zero;
    fma.rn.{kind} $0, value, $2, zero;
    }}"""


@triton.constexpr_function
def _int8_ptx(half: int, is_bfloat16: bool, has_zero_points: bool) -> str:
    """From codes, scales and any zero points. A byte is its low seven bits less its top one.

    Each is or-ed into a float whose last place is 1. In bfloat16 the top bit doubles 128, which adds as much.
    """
    kind, base, minus_one = ("bf16x2", 0x4300, 0xBF80) if is_bfloat16 else ("f16x2", 0x6400, 0xBC00)
    return f"""{{
    .reg .b32 code, top, base, negate, zero;
    shr.b32 code, $1, {8 * half};
    mov.b32 base, {base * BOTH_HALVES};
    lop3.b32 top, code, {0x80 * BOTH_HALVES}, base, 0xEA;
    lop3.b32 code, code, {0x7F * BOTH_HALVES}, base, 0xEA;
    mov.b32 negate, {minus_one * BOTH_HALVES};
    mov.b32 zero, {0x8000 * BOTH_HALVES};
    fma.rn.{kind} code, top, negate, code;
    {f"fma.rn.{kind} code, $3, negate, code;" if has_zero_points else ""}
    fma.rn.{kind} $0, code, $2, zero;
    }}"""


@triton.jit
def widen_fp8(
    codes: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """Half INDEX of a tile: its float32 weights, rounded to `dtype`."""
    factors = scales.to(tl.float32, bitcast=True)
    if PAIRED:
        PTX: tl.constexpr = _fp8_ptx(INDEX, dtype == tl.bfloat16)
        bits = tl.inline_asm_elementwise(PTX, "=r,r,r", [codes, factors.to(dtype)], tl.int16, True, 2)
        weights = bits.to(dtype, bitcast=True)
    else:
        weights = (e4m3_on_top(codes.to(tl.int32) << 24 - 8 * INDEX) * factors).to(dtype)
    return weights


@triton.jit
def _signed_byte(words: tl.tensor) -> tl.tensor:
    """Each int32's lowest, as float32. A GPU's own conversion is far slower than this."""
    return (words & 255 ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)


@triton.jit
def widen_int8(
    codes: tl.tensor,
    scales: tl.tensor,
    INDEX: tl.constexpr,
    dtype: tl.constexpr,
    PAIRED: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
) -> tl.tensor:
    """The same. If ASYMMETRIC, the scales hold their zero points."""
    factors = (scales & (-1 - _ZERO_POINT) if ASYMMETRIC else scales).to(tl.float32, bitcast=True)
    if PAIRED:
        PTX: tl.constexpr = _int8_ptx(INDEX, dtype == tl.bfloat16, ASYMMETRIC)
        if ASYMMETRIC:
            operands = [codes, factors.to(dtype), _signed_byte(scales).to(dtype)]
            bits = tl.inline_asm_elementwise(PTX, "=r,r,r,r", operands, tl.int16, True, 2)
        else:
            bits = tl.inline_asm_elementwise(PTX, "=r,r,r", [codes, factors.to(dtype)], tl.int16, True, 2)
        weights = bits.to(dtype, bitcast=True)
    else:
        values = _signed_byte(codes.to(tl.int32) >> 8 * INDEX)
        if ASYMMETRIC:
            values -= _signed_byte(scales)
        weights = (values * factors).to(dtype)
    return weights
