"""How each encoding's codes become float32 values, in a CPU's registers.

A step is 128 bytes of a tile. For each of its 32 outputs it has two shorts, each with a byte of codes from
one segment of the inputs and a byte from the next. A code's value is exactly its number over a power of two,
which the finished sums are multiplied by.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from llvmlite import ir

from seriatim.kernels.cpu import simd
from seriatim.kernels.cpu.simd import FLOATS, I8, I16, I64, LANES, WORDS, Value
from seriatim.kernels.cpu.tile import TILE_COLUMNS
from seriatim.kernels.matrices import BYTE_MASK, ZERO_POINT_MASK, Encoding

_SHORTS = ir.VectorType(I16, TILE_COLUMNS)
_HALVES = ir.VectorType(ir.HalfType(), LANES)

Panels = list[Value]  # Two vectors, for a tile's 32 outputs.


def _all(kind: Any, value: float) -> Value:
    return kind([value] * kind.count)


def _read(builder: Any, pointer: Value, kind: Any, index: int) -> Value:
    return builder.load(builder.gep(builder.bitcast(pointer, kind.as_pointer()), [I64(index)]), align=1)


class Decoder(ABC):
    """Emits the instructions for one encoding."""

    bits: ClassVar[int]
    lane: ClassVar[torch.dtype]  # So much of one output's codes is followed by the next output's.
    lowered_bits: ClassVar[int]  # A value times its factor is the weight over 2 to this power.
    scale_bytes: ClassVar[int] = 4
    has_zero_points: ClassVar[bool] = False
    flipped: ClassVar[int] = 0  # These bits of each byte are inverted when it is packed.

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self.step_depth = 16 // self.bits

    @classmethod
    def locate(cls, half: int, place: int) -> tuple[int, int]:
        """The short and the lowest bit of a step's input, in the first or second segment of its pair."""
        short, bit = divmod(place * cls.bits, 8)
        return short, 8 * half + bit

    @abstractmethod
    def values(self, step: Value, half: int, place: int) -> Panels: ...

    def factors(self, scales: Value) -> Panels:
        """What a segment's sums are multiplied by."""
        return [_read(self._builder, scales, FLOATS, panel) for panel in range(2)]

    def zero_points(self, scales: Value) -> Panels:
        return [_all(FLOATS, 0.0)] * 2


class Integers(Decoder):
    """Unsigned codes. Each is put in the mantissa of a power of two, which is then subtracted."""

    lane = torch.int32
    lowered_bits = 37  # As `masked` needs.
    has_zero_points = True
    zero_point_mask: ClassVar[int]

    def values(self, step: Value, half: int, place: int) -> Panels:
        builder = self._builder
        short, bit = self.locate(half, place)
        base = _all(FLOATS, 2.0 ** (23 - bit - self.lowered_bits))
        panels = []
        for panel in range(2):
            shorts = builder.lshr(_read(builder, step, WORDS, panel), _all(WORDS, 16 * short))
            code = builder.and_(shorts, _all(WORDS, 2**self.bits - 1 << bit))
            added = builder.or_(code, builder.bitcast(base, WORDS))
            panels.append(builder.fsub(builder.bitcast(added, FLOATS), base))
        return panels

    def _scale_bits(self, scales: Value, mask: int) -> Panels:
        words = (_read(self._builder, scales, WORDS, panel) for panel in range(2))
        return [self._builder.and_(each, _all(WORDS, mask)) for each in words]

    def factors(self, scales: Value) -> Panels:
        return [
            self._builder.bitcast(each, FLOATS) for each in self._scale_bits(scales, ~self.zero_point_mask)
        ]

    def zero_points(self, scales: Value) -> Panels:
        builder = self._builder
        stored = self._scale_bits(scales, self.zero_point_mask)
        return [builder.sitofp(builder.xor(each, _all(WORDS, self.flipped)), FLOATS) for each in stored]


class _Int4(Integers):
    bits = 4
    zero_point_mask = ZERO_POINT_MASK


class _AsymmetricInt8(Integers):
    bits = 8
    flipped = 128
    zero_point_mask = BYTE_MASK


class _Int8(_AsymmetricInt8):
    zero_point_mask = 0


class Floats(Decoder):
    """A code's sign, exponent and mantissa go to their places in a float16, subnormal ones included."""

    lane = torch.int16
    exponent_bits: ClassVar[int]

    @classmethod
    def widening(cls, exponent_bits: int) -> tuple[int, int]:
        """The signed shift and the mask that make a 16-bit float of a code at the top of a short."""
        gap = exponent_bits - cls.exponent_bits
        return gap, 0x8000 | 2 ** (cls.bits - 1) - 1 << 16 - cls.bits - gap

    def widened(self, shorts: Value, bit: int) -> Panels:
        builder = self._builder
        gap, mask = self.widening(5)
        moved = builder.ashr(builder.shl(shorts, _all(_SHORTS, 16 - self.bits - bit)), _all(_SHORTS, gap))
        bits = builder.and_(moved, _all(_SHORTS, mask - 0x10000))
        panels = (simd.emit_shuffle(builder, bits, bits, list(range(at, at + LANES))) for at in (0, LANES))
        return [builder.fpext(builder.bitcast(each, _HALVES), FLOATS) for each in panels]

    def values(self, step: Value, half: int, place: int) -> Panels:
        short, bit = self.locate(half, place)
        return self.widened(_read(self._builder, step, _SHORTS, short), bit)


class _Fp8(Floats):
    bits = 8
    exponent_bits = 4
    lowered_bits = 8


class _Nvfp4(Floats):
    """Its scales are lowered too, as FP8's codes are."""

    bits = 4
    exponent_bits = 2
    lowered_bits = 14 + _Fp8.lowered_bits
    scale_bytes = 1

    def factors(self, scales: Value) -> Panels:
        codes = _read(self._builder, scales, ir.VectorType(I8, TILE_COLUMNS), 0)
        return _Fp8(self._builder).widened(self._builder.zext(codes, _SHORTS), 0)


DECODERS: dict[Encoding, type[Decoder]] = {
    Encoding.INT4: _Int4,
    Encoding.NVFP4: _Nvfp4,
    Encoding.FP8: _Fp8,
    Encoding.INT8: _Int8,
    Encoding.ASYMMETRIC_INT8: _AsymmetricInt8,
}
