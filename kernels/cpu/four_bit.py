"""Register tiles over GPTQ Int4 and MXFP4 weights, 32 columns wide.

Every code widens exactly to float32, and each output is then the same chain of fused multiply-adds as for
any other weight. One or two rows take the weights straight from the registers. More share a widened copy.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from seriatim.kernels.cpu import simd
from seriatim.kernels.cpu.jit import routine
from seriatim.kernels.cpu.panels import pad_to_tiles
from seriatim.kernels.cpu.simd import FLOATS, I16, I64, LANES, WORDS, Pointer, Value, at, primitive
from seriatim.kernels.cpu.tile import MAX_DEPTH, ROW_STRIDE, TILE_COLUMNS, multiply
from seriatim.kernels.matrices import CODES_PER_WORD, ZERO_POINT_MASK, Encoding, Quantized

# So many inputs' widened weights stay in the first-level cache.
_STAGE_DEPTH = 128
STAGE_FLOATS = _STAGE_DEPTH * TILE_COLUMNS
_PREFETCH_WORDS = 1024
_SHORTS = ir.VectorType(I16, TILE_COLUMNS)


def pack(weight: Quantized) -> tuple[Tensor, Tensor]:
    """Codes as [tiles, in / 8, 32] words and scales as [tiles, groups, 32], zero-padded to whole tiles."""

    def tiled(values: Tensor) -> Tensor:
        return pad_to_tiles(values).view(-1, TILE_COLUMNS, values.shape[1]).transpose(1, 2).contiguous()

    if weight.encoding is Encoding.GPTQ_INT4:
        return tiled(weight.codes), tiled(weight.scales)
    halves = tiled(weight.codes.contiguous().view(torch.int16))  # MXFP4 widens by way of 16-bit lanes.
    return halves.view(len(halves), -1).view(torch.int32).view(len(halves), -1, TILE_COLUMNS), tiled(
        weight.scales
    )


def _all(kind: Any, value: float) -> Value:
    return kind([value] * kind.count)


def _panels(builder: Any, pointer: Value, kind: Any) -> list[Value]:
    return [simd.emit_read(builder, builder.gep(pointer, [I64(first)]), kind) for first in (0, LANES)]


class _Int4:
    """A code is masked into the mantissa of a power of two, b, and (b + code) * scale - (b + zero) * scale
    is one fused multiply-add. Both products are exact for a 16-bit scale, since b has at most 12 bits.
    """

    _BASES = (2.0**11, 2.0**7)  # For codes at bits 12 and 16, so that one shift serves two.

    def __init__(self, builder: Any, scales: Value) -> None:
        self._builder = builder
        self._scales = []
        self._offsets = []
        for bits in _panels(builder, scales, WORDS):
            zero = builder.sitofp(builder.and_(bits, _all(WORDS, ZERO_POINT_MASK)), FLOATS)
            scale = builder.bitcast(builder.and_(bits, _all(WORDS, ~ZERO_POINT_MASK)), FLOATS)
            self._scales.append(scale)
            self._offsets.append(
                [builder.fmul(builder.fsub(_all(FLOATS, -base), zero), scale) for base in self._BASES]
            )

    def weights(self, codes: Value) -> Iterator[list[Value]]:
        """Both panels' weights, for each of a word's inputs in turn."""
        words = _panels(self._builder, codes, WORDS)
        for index in range(CODES_PER_WORD):
            yield [self._widen(word, panel, index) for panel, word in enumerate(words)]

    def _widen(self, word: Value, panel: int, index: int) -> Value:
        builder = self._builder
        odd = index % 2
        shift = 12 - 4 * (index - odd)
        moved = (builder.shl if shift > 0 else builder.lshr)(word, _all(WORDS, abs(shift)))
        code = builder.and_(moved, _all(WORDS, 15 << (12 + 4 * odd)))
        bits = builder.or_(code, builder.bitcast(_all(FLOATS, self._BASES[odd]), WORDS))
        value = builder.bitcast(bits, FLOATS)
        return simd.emit_fma(builder, value, self._scales[panel], self._offsets[panel][odd])


class _Mxfp4:
    """A code's sign, exponent and mantissa go to their places in a float16, which is then 2^-14 of it."""

    def __init__(self, builder: Any, scales: Value) -> None:
        self._builder = builder
        self._scales = []
        for exponents in _panels(builder, scales, ir.VectorType(ir.IntType(8), LANES)):
            raised = builder.add(builder.zext(exponents, WORDS), _all(WORDS, 14))
            capped = simd.emit_call(builder, "llvm.umin.v16i32", WORDS, raised, _all(WORDS, 255))
            self._scales.append(builder.bitcast(builder.shl(capped, _all(WORDS, 23)), FLOATS))

    def weights(self, codes: Value) -> Iterator[list[Value]]:
        builder = self._builder
        for shorts in _panels(builder, codes, _SHORTS):
            for shift in (12, 8, 4, 0):
                moved = builder.ashr(builder.shl(shorts, _all(_SHORTS, shift)), _all(_SHORTS, 3))
                bits = builder.and_(moved, _all(_SHORTS, 0x8E00 - 0x10000))
                yield [self._widen(bits, panel) for panel in range(2)]

    def _widen(self, bits: Value, panel: int) -> Value:
        builder = self._builder
        lanes = simd.emit_shuffle(builder, bits, bits, list(range(panel * LANES, (panel + 1) * LANES)))
        value = builder.fpext(builder.bitcast(lanes, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        return builder.fmul(value, self._scales[panel])


def _walk(
    builder: Any, scale_type: Any, codes: Value, scales: Value, words: Value, use: Callable[..., None]
) -> None:
    """Emit `use(input, panel, weights)` for `words` words of one group."""
    group = (_Mxfp4 if scale_type.dtype == types.uint8 else _Int4)(builder, scales)
    with cgutils.for_range(builder, words) as loop:
        here = builder.gep(codes, [builder.mul(loop.index, I64(TILE_COLUMNS))])
        for line in (0, LANES):
            simd.emit_prefetch(builder, builder.gep(here, [I64(_PREFETCH_WORDS + line)]))
        for index, panels in enumerate(group.weights(here)):
            k = builder.add(builder.mul(loop.index, I64(CODES_PER_WORD)), I64(index))
            for panel, weights in enumerate(panels):
                use(k, panel, weights)


def _tile(rows: int) -> Callable[..., None]:
    """Generate the loop that carries on `rows` rows of sums, which are [rows, 32]."""

    @primitive(types.void, None, None, None, types.int64, None)
    def tile(builder: Any, kinds: Any, *values: Value) -> None:
        x, codes, scales, words, out = values
        places = [builder.gep(out, [I64(first)]) for first in range(0, rows * TILE_COLUMNS, LANES)]
        sums = [cgutils.alloca_once_value(builder, simd.emit_read(builder, each, FLOATS)) for each in places]

        def use(k: Value, panel: int, weights: Value) -> None:
            for row in range(rows):
                left = builder.load(builder.gep(x, [builder.add(I64(row * ROW_STRIDE), k)]))
                total = sums[2 * row + panel]
                added = simd.emit_fma(builder, simd.emit_splat(builder, left), weights, builder.load(total))
                builder.store(added, total)

        _walk(builder, kinds[2], codes, scales, words, use)
        for place, total in zip(places, sums, strict=True):
            simd.emit_store(builder, place, builder.load(total))

    return tile


_1x32 = _tile(1)
_2x32 = _tile(2)


@primitive(types.void, None, None, types.int64, None)
def _widen(builder: Any, kinds: Any, codes: Value, scales: Value, words: Value, stage: Value) -> None:
    def use(k: Value, panel: int, weights: Value) -> None:
        place = builder.mul(builder.add(k, I64(panel * _STAGE_DEPTH)), I64(LANES))
        simd.emit_store(builder, builder.gep(stage, [place]), weights)

    _walk(builder, kinds[1], codes, scales, words, use)


@routine
def product(
    x: Pointer,
    slab: int,
    rows: int,
    depth: int,
    codes: Pointer,
    scales: Pointer,
    group_size: int,
    sums: Pointer,
    stage: Pointer,
) -> None:
    """sums[rows, 32] = x[rows, depth] @ one tile of weights. Each MAX_DEPTH of x starts `slab` further on."""
    for first in range(0, rows * TILE_COLUMNS, LANES):
        simd.store(sums, first, simd.splat(0.0))
    group = scales
    group_end = group_size
    k = 0
    staged = 0
    while k < depth:
        inputs = at(x, k // MAX_DEPTH * (slab - MAX_DEPTH))
        stop = min(depth, group_end, k - k % MAX_DEPTH + MAX_DEPTH if rows <= 2 else staged + _STAGE_DEPTH)
        here = at(codes, k // CODES_PER_WORD * TILE_COLUMNS)
        words = (stop - k) // CODES_PER_WORD
        if rows == 1:
            _1x32(at(inputs, k), here, group, words, sums)
        elif rows == 2:
            _2x32(at(inputs, k), here, group, words, sums)
        else:
            _widen(here, group, words, at(stage, (k - staged) * LANES))
            if stop == min(depth, staged + _STAGE_DEPTH):
                a = at(inputs, staged)
                count = stop - staged
                multiply(a, rows, stage, _STAGE_DEPTH * LANES, count, sums, TILE_COLUMNS, True, None)
                staged = stop
        if stop == group_end:
            group = at(group, TILE_COLUMNS)
            group_end = group_end + group_size
        k = stop
