"""A faster way from codes to sums, for AMD's CPUs with AVX2, where decoding and not memory is the limit.

A code's bits are only masked in a float32. That leaves a far smaller number than its value, and often a
subnormal one, which Zen multiplies at full speed. The input that it meets is raised by the same power of two.
So the exact product is that of `decoders`, and the sums have the same bits.

It is assembly because it needs all sixteen registers, and LLVM then spills a sum.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from seriatim.kernels.cpu import features, simd
from seriatim.kernels.cpu.decoders import Decoder, Floats, Integers, Panels
from seriatim.kernels.cpu.simd import I32, LANES, Value
from seriatim.kernels.cpu.tile import TILE_COLUMNS

IS_USED = features._IS_AMD and features.HAS_AVX2 and not features.HAS_AVX512
# A float's code lies in a bfloat16 and not a float16, whose exponent's bias is so much less.
MOST_RAISED_BITS = 127 - 15
_WIDTH = 8
_REGISTER = ir.VectorType(ir.FloatType(), _WIDTH)
_PER_CHAIN = TILE_COLUMNS // _WIDTH
# The operands are two chains' sums, those again as inputs, and then pointers. The other registers are ours.
_SUMS = 2 * _PER_CHAIN
_CODES, _MASKS, *_INPUTS = (f"${2 * _SUMS + index}" for index in range(4))
_CONSTRAINTS = ",".join(
    [
        *["=x"] * _SUMS,
        *map(str, range(_SUMS)),
        *"rrrr",
        *(f"~{{ymm{n}}}" for n in range(_SUMS, 16)),
        "~{memory}",
    ]
)


binding.initialize_native_asmparser()


def raised_bits(decoder: type[Decoder], half: int, place: int) -> int:
    """The power of two by which the input at that place of a segment is raised."""
    if issubclass(decoder, Integers):
        return 149 - decoder.lowered_bits - decoder.locate(half, place)[1]
    return MOST_RAISED_BITS


def _turns(decoder: Decoder, halves: Sequence[int]) -> Iterator[tuple[int, int, list[int], list[str]]]:
    """For each input of each segment: its short, its bit, the chains that take it, and their loads."""
    for place in range(decoder.step_depth):
        for half in sorted(set(halves)):
            chains = [chain for chain, own in enumerate(halves) if own == half]
            loads = [f"vbroadcastss {4 * place}({_INPUTS[chain]}), %ymm{12 + chain}" for chain in chains]
            yield *decoder.locate(half, place), chains, loads


def _multiply_adds(value: int, chains: Sequence[int], part: int) -> list[str]:
    return [f"vfmadd231ps %ymm{12 + chain}, %ymm{value}, ${chain * _PER_CHAIN + part}" for chain in chains]


def _of_integers(decoder: Integers, halves: Sequence[int]) -> tuple[list[str], list[int]]:
    """The instructions of a step, and their masks."""
    words = range(8, 12)
    lines = [f"vmovdqu {32 * part}({_CODES}), %ymm{word}" for part, word in enumerate(words)]
    masks: list[int] = []
    lowest_short = 0
    for short, bit, chains, loads in _turns(decoder, halves):
        if short != lowest_short:
            lines += [f"vpsrld $$16, %ymm{word}, %ymm{word}" for word in words]
            lowest_short = short
        lines += [*loads, f"vpbroadcastd {4 * len(masks)}({_MASKS}), %ymm14"]
        masks.append(2**decoder.bits - 1 << bit)
        for part, word in enumerate(words):
            lines += [f"vpand %ymm14, %ymm{word}, %ymm15", *_multiply_adds(15, chains, part)]
    return lines, masks


def _of_floats(decoder: Floats, halves: Sequence[int]) -> tuple[list[str], list[int]]:
    """The same. A word has two outputs' bfloat16s, so the even outputs' sums come before the odd ones'."""
    gap, mask = decoder.widening(8)
    lines = [f"vpbroadcastd ({_MASKS}), %ymm14", f"vpbroadcastd 4({_MASKS}), %ymm15"]
    loaded = None
    for short, bit, chains, loads in _turns(decoder, halves):
        is_high, within = divmod(bit, 8)
        if (short, within) != loaded:  # Both bytes' codes go to the top of those bytes.
            for part in range(2):
                lines.append(f"vmovdqu {64 * short + 32 * part}({_CODES}), %ymm{8 + part}")
                if above := 8 - decoder.bits - within:
                    lines.append(f"vpsllw $${above}, %ymm{8 + part}, %ymm{8 + part}")
            loaded = short, within
        lines += loads
        for part in range(2):
            # A signed multiply of the low byte does what two shifts would.
            moved = f"vpsraw $${gap}, %ymm{8 + part}" if is_high else f"vpmaddubsw %ymm{8 + part}, %ymm15"
            lines += [f"{moved}, %ymm10", "vpslld $$16, %ymm10, %ymm11"]
            for value, own in ((10, 2 + part), (11, part)):
                lines += [f"vpand %ymm14, %ymm{value}, %ymm{value}", *_multiply_adds(value, chains, own)]
    return lines, [mask << 16, 0x10001 << 8 - gap]


def add_products(
    builder: Any, decoder: Decoder, step: Value, halves: Sequence[int], inputs: Sequence[Value], sums: Panels
) -> Panels:
    """Carry on two chains, each with two panels of `sums`, from raised inputs of those halves of a pair."""
    if isinstance(decoder, Integers):
        lines, masks = _of_integers(decoder, halves)
    elif isinstance(decoder, Floats):
        lines, masks = _of_floats(decoder, halves)
    constants = ir.ArrayType(I32, len(masks))(masks)
    table = cgutils.global_constant(builder, builder.module.get_unique_name("masks"), constants)
    lanes = [list(range(first, first + _WIDTH)) for first in (0, _WIDTH)]
    operands = [simd.emit_shuffle(builder, each, each, own) for each in sums for own in lanes]
    operands += [step, table, *inputs]
    kind = ir.FunctionType(ir.LiteralStructType([_REGISTER] * _SUMS), [each.type for each in operands])
    result = builder.asm(kind, "\n".join(lines), _CONSTRAINTS, operands, False)
    parts = [builder.extract_value(result, index) for index in range(_SUMS)]
    return [
        simd.emit_shuffle(builder, parts[at], parts[at + 1], list(range(LANES))) for at in range(0, _SUMS, 2)
    ]


def in_order(builder: Any, decoder: Decoder, sums: Panels) -> Panels:
    """One chain's sums, by output."""
    if isinstance(decoder, Integers):
        return sums
    lanes = [column // 2 + column % 2 * LANES for column in range(TILE_COLUMNS)]
    return [simd.emit_shuffle(builder, sums[0], sums[1], lanes[at : at + LANES]) for at in (0, LANES)]
