"""Four-bit weights on a GPU: their layout, and how a kernel widens them.

A tile of 128 inputs is stored as 32 int16s an output. Each holds one code from every quarter of the tile, so
a quarter is widened element by element, in the registers from which the tensor cores read it. Two neighbours
share a register, and every instruction works on both. NVFP4's groups are half as long, and so are its tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from seriatim.kernels.matrices import CODES_PER_WORD, MXFP4_GROUP, ZERO_POINT_MASK, Encoding, Quantized

QUARTER = tl.constexpr(MXFP4_GROUP)
PACKED_TILE = tl.constexpr(4 * MXFP4_GROUP)
_ZERO_POINT = tl.constexpr(ZERO_POINT_MASK)
BOTH_HALVES = 0x10001

# A bfloat16 with an E2M1 code's sign at bit 15 and the rest at bits 8 to 6 is 2^-126 of the code's value.
# These are the shifts to the left that take each quarter's bits there.
_SIGN_SHIFTS = (0, 6, 1, 2)
_MAGNITUDE_SHIFTS = (0, 6, 3, -4)


def _placed(codes: Tensor, quarter: int, is_float: bool) -> Tensor:
    """A quarter's codes, at the bits that they have in an int16."""
    if not is_float:
        return codes << 4 * quarter
    return codes >> 3 << 15 - _SIGN_SHIFTS[quarter] | (codes & 7) << 6 - _MAGNITUDE_SHIFTS[quarter]


def pack(weight: Quantized, device: torch.device) -> tuple[Tensor, Tensor]:
    """Codes as [tiles, out, a quarter], so that a tile is one stretch of memory, and scales as [groups, out].

    Scales are int32. Those of MXFP4 and NVFP4 are bytes, and a tile's four share a word.
    """
    is_float = weight.encoding in (Encoding.MXFP4, Encoding.NVFP4)
    length = weight.group_size if is_float else QUARTER.value
    padding = -weight.shape[1] % PACKED_TILE.value
    scales = weight.scales.to(device)
    if is_float:
        scales = pad(scales, (0, padding // length)).contiguous().view(torch.int32)
    words = pad(weight.codes.to(device), (0, padding // CODES_PER_WORD))
    pairs = words.contiguous().view(torch.uint8).view(len(words), -1, 4, length // 2).transpose(0, 1)
    byte = torch.arange(256)
    packed = torch.zeros(pairs[:, :, 0].shape, dtype=torch.int32, device=device)
    for quarter in range(4):
        low, high = (_placed(codes, quarter, is_float) for codes in (byte & 15, byte >> 4))
        packed |= (low | high << 16).int().to(device)[pairs[:, :, quarter].int()]
    return packed.view(torch.int16), scales.T.contiguous()


@triton.constexpr_function
def _shift(target: str, left: int) -> str:
    return f"shl.b32 {target}, $1, {left};" if left >= 0 else f"shr.b32 {target}, $1, {-left};"


# Ampere has no arithmetic on pairs of bfloat16 but fma, so a product is one with -0.0, which keeps its sign.
@triton.constexpr_function
def _e2m1_ptx(quarter: int) -> str:
    """From codes and scales. Multiplying by 2^126 first is exact."""
    return f"""{{
    .reg .b32 sign, value, gain, zero;
    {_shift("sign", _SIGN_SHIFTS[quarter])}
    {_shift("value", _MAGNITUDE_SHIFTS[quarter])}
    and.b32 sign, sign, {0x8000 * BOTH_HALVES};
    and.b32 value, value, {0x01C0 * BOTH_HALVES};
    or.b32 value, value, sign;
    mov.b32 gain, {0x7E80 * BOTH_HALVES};
    mov.b32 zero, {0x8000 * BOTH_HALVES};
    fma.rn.bf16x2 value, value, gain, zero;
    fma.rn.bf16x2 $0, value, $2, zero;
    }}"""


@triton.constexpr_function
def _int4_ptx(quarter: int, is_bfloat16: bool) -> str:
    """From codes, scales and zero points. An integer or-ed into a float whose last place is 1 adds to it."""
    kind, base, minus_one = ("bf16x2", 0x4300, 0xBF80) if is_bfloat16 else ("f16x2", 0x6400, 0xBC00)
    return f"""{{
    .reg .b32 code, point, base, negate, zero;
    {_shift("code", -4 * quarter)}
    mov.b32 base, {base * BOTH_HALVES};
    lop3.b32 code, code, {15 * BOTH_HALVES}, base, 0xEA;
    or.b32 point, $3, base;
    mov.b32 negate, {minus_one * BOTH_HALVES};
    mov.b32 zero, {0x8000 * BOTH_HALVES};
    fma.rn.{kind} code, point, negate, code;
    fma.rn.{kind} $0, code, $2, zero;
    }}"""


@triton.constexpr_function
def _float32_shifts(quarter: int) -> tuple[int, int]:
    return 16 + _SIGN_SHIFTS[quarter], 16 + _MAGNITUDE_SHIFTS[quarter]


@triton.jit
def e4m3_on_top(words: tl.tensor) -> tl.tensor:
    """The E4M3 float in each int32's highest byte, as float32. By its bits, since sm_80 has no such type."""
    return (words >> 4 & 0x87F00000 - (1 << 32)).to(tl.float32, bitcast=True) * 2.0**120


# Triton keeps what follows in the tensor cores' layout only while it is made of loads and constants. A range
# or a scalar in it would send every weight through shared memory.
@triton.jit
def _widen_e2m1(
    codes: tl.tensor, factors: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """Quarter INDEX of a tile, rounded once to `dtype`. The factors are bfloat16 if PAIRED, else float32."""
    if PAIRED:
        bits = tl.inline_asm_elementwise(_e2m1_ptx(INDEX), "=r,r,r", [codes, factors], tl.int16, True, 2)
        weights = bits.to(dtype, bitcast=True)
    else:
        SHIFTS: tl.constexpr = _float32_shifts(INDEX)
        wide = codes.to(tl.int32)
        bits = wide << SHIFTS[0] & -0x80000000 | wide << SHIFTS[1] & 0x01C00000
        weights = (bits.to(tl.float32, bitcast=True) * 2.0**126 * factors).to(dtype)
    return weights


@triton.jit
def widen_mxfp4(
    codes: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """The same, from a tile's word of scales."""
    exponents = scales >> 8 * INDEX & 255
    factors = (exponents << 7).to(tl.int16) if PAIRED else (exponents << 23).to(tl.float32, bitcast=True)
    return _widen_e2m1(codes, factors, INDEX, dtype, PAIRED)


@triton.jit
def widen_nvfp4(
    codes: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """The same, without the rows' scales. A code times its group's scale has 6 bits, so nothing rounds."""
    factors = e4m3_on_top(scales << 24 - 8 * INDEX)
    if PAIRED:
        factors = (factors.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
    return _widen_e2m1(codes, factors, INDEX, dtype, PAIRED)


@triton.jit
def widen_int4(
    codes: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """The same, from scales that hold their zero points."""
    points = scales & _ZERO_POINT
    factors = (scales & (-1 - _ZERO_POINT)).to(tl.float32, bitcast=True)
    if PAIRED:
        operands = [codes, factors.to(dtype), points.to(tl.int16)]
        PTX: tl.constexpr = _int4_ptx(INDEX, dtype == tl.bfloat16)
        weights = tl.inline_asm_elementwise(PTX, "=r,r,r,r", operands, tl.int16, True, 2).to(
            dtype, bitcast=True
        )
    else:
        values = (codes.to(tl.int32) >> 4 * INDEX & 15 | 0x4B000000).to(tl.float32, bitcast=True)
        weights = ((values - (points | 0x4B000000).to(tl.float32, bitcast=True)) * factors).to(dtype)
    return weights
