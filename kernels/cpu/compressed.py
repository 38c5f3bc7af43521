"""bfloat16 weights in 12 bits each, with no loss. One stream waits for memory, so fewer bytes are faster.

A unit is 4 inputs of a tile's 32 outputs: four vectors of 32 weights. A weight's high byte holds its sign and
all but the last bit of its exponent. In nearly every unit those exponents lie within 8 of the least, which is
then the unit's header. Such a unit is three planes of 64 bytes: the low bytes of vectors 0 and 1, those of 2
and 3, and for each of them a nibble with the sign and the exponent less the header. Any other unit keeps
three vectors as they are, and the fourth among the escapes. Its header is the complement of that escape's
number.

A few rows take restored weights straight from the registers. More share a copy, in the panels that the tile
reads. Either way no sum changes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor

from seriatim.kernels.cpu import amx, simd
from seriatim.kernels.cpu.features import HAS_AMX, HAS_AVX2, HAS_AVX512
from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
from seriatim.kernels.cpu.simd import FLOATS, I8, I16, I32, I64, LANES, Pointer, Value, at, primitive
from seriatim.kernels.cpu.tile import (
    BFLOAT16_PANEL,
    MAX_DEPTH,
    ROW_STRIDE,
    TILE_COLUMNS,
    emit_widened,
    multiply,
)
from seriatim.kernels.matrices import Rows, in_chunks

UNIT_DEPTH = 4
UNIT_SHORTS = 3 * TILE_COLUMNS
PAIRED_DEPTH = 32  # For the matrix instructions, the inputs are padded to a multiple of this.
_UNIT_WEIGHTS = UNIT_DEPTH * TILE_COLUMNS
_PLANE_BYTES = 2 * TILE_COLUMNS
_STAGE_DEPTH = 1024
STAGE_FLOATS = _STAGE_DEPTH * TILE_COLUMNS // 2
_SHORT_STAGE_DEPTH = 128  # So that memory is never long without requests.
_FEW_ROWS = 4
_STREAMS = 8  # A core reads memory faster from several pages at once than from one.


class Compressed(NamedTuple):
    """A weight matrix as units."""

    codes: Tensor  # [tiles, units, UNIT_SHORTS]
    headers: Tensor  # [tiles, units], int32
    escapes: Tensor  # [escapes, 32]


@cache
def places(is_paired: bool) -> Array:
    """[input, output] to the place of that weight among a unit's four vectors."""
    k, column = np.indices((UNIT_DEPTH, TILE_COLUMNS))
    if is_paired:  # A word holds two inputs of one output, and a vector one pair of one panel.
        return np.asarray((k // 2 * TILE_COLUMNS + column) * 2 + k % 2)
    half = BFLOAT16_PANEL // 2
    panel, within = divmod(column, BFLOAT16_PANEL)
    return np.asarray(k * TILE_COLUMNS + panel * BFLOAT16_PANEL + within % half * 2 + within // half)


@routine
def _pack_unit(unit: Array, codes: Array, fourth: Array) -> int:
    """Returns the header, which is -1 for an escape."""
    lowest = np.uint16(0x7F)
    highest = np.uint16(0)
    for index in range(_UNIT_WEIGHTS):
        lowest = min(lowest, np.uint16(unit[index] >> 8 & 0x7F))
        highest = max(highest, np.uint16(unit[index] >> 8 & 0x7F))
    if highest - lowest >= 8:
        codes[:] = unit[:UNIT_SHORTS]
        fourth[:] = unit[UNIT_SHORTS:]
        return -1
    planes = simd.as_bytes(at(codes, 0))
    for place in range(_PLANE_BYTES):
        lane = place // 16 * 8 + place % 8
        vector = place // 8 % 2
        nibbles = 0
        for plane in range(2):
            weight = unit[(2 * plane + vector) * TILE_COLUMNS + lane]
            planes[plane * _PLANE_BYTES + place] = weight & 0xFF
            nibbles |= (weight >> 12 & 8 | (weight >> 8 & 0x7F) - lowest) << 4 * plane
        planes[2 * _PLANE_BYTES + place] = nibbles
    return int64(lowest)


@routine
def _pack_tile(rows: Array, order: Array, codes: Array, headers: Array, fourths: Array) -> None:
    unit = np.empty(_UNIT_WEIGHTS, np.uint16)
    for index in range(len(headers)):
        for column in range(TILE_COLUMNS):
            source = at(rows, column * rows.shape[1] + index * UNIT_DEPTH)
            for k in range(UNIT_DEPTH):
                at(unit, 0)[order[k, column]] = source[k]
        headers[index] = _pack_unit(unit, codes[index], fourths[index])


@kernel
def _pack_tiles(rows: Array, order: Array, codes: Array, headers: Array, fourths: Array) -> None:
    for tile in prange(len(rows)):
        _pack_tile(rows[tile], order, codes[tile], headers[tile], fourths[tile])


def padded_depth(depth: int, is_paired: bool) -> int:
    return depth + -depth % (PAIRED_DEPTH if is_paired else UNIT_DEPTH)


def pack(weight: Rows, is_paired: bool, empty: Callable[..., Tensor], first_escape: int = 0) -> Compressed:
    """From [out, in], zero-padded to whole units."""
    columns, depth = weight.shape
    padded = padded_depth(depth, is_paired)
    shape = (-(-columns // TILE_COLUMNS), padded // UNIT_DEPTH)
    codes = empty(*shape, UNIT_SHORTS, dtype=torch.uint16)
    headers = empty(*shape, dtype=torch.int32)
    escapes = []
    for first, rows in in_chunks(weight, TILE_COLUMNS):
        if padded > depth or len(rows) % TILE_COLUMNS:
            rows = torch.nn.functional.pad(rows, (0, padded - depth, 0, -len(rows) % TILE_COLUMNS))
        tiles = rows.contiguous().view(torch.uint16).view(-1, TILE_COLUMNS, padded).numpy()
        own = slice(first // TILE_COLUMNS, first // TILE_COLUMNS + len(tiles))
        own_headers = headers[own].numpy()
        fourths = np.empty((*own_headers.shape, TILE_COLUMNS), np.uint16)
        _pack_tiles(tiles, places(is_paired), codes[own].numpy(), own_headers, fourths)
        escapes.append(fourths[is_escape := own_headers < 0])
        own_headers[is_escape] = ~np.arange(first_escape, first_escape + len(escapes[-1]))
        first_escape += len(escapes[-1])
    return Compressed(codes, headers, torch.from_numpy(np.concatenate(escapes)))


def _emit_high_bytes(builder: Any, nibbles: Value, base: Value) -> Value:
    """Each weight's sign and upper seven exponent bits. x86 looks them up in one instruction."""
    kind = nibbles.type
    first = builder.insert_element(kind(ir.Undefined), base, I32(0))
    bases = simd.emit_shuffle(builder, first, first, [0] * kind.count)
    if not HAS_AVX2:
        signs = builder.shl(builder.and_(nibbles, kind([8] * kind.count)), kind([4] * kind.count))
        return builder.add(builder.or_(signs, builder.and_(nibbles, kind([7] * kind.count))), bases)
    table = builder.add(kind([*range(8), *range(-128, -120)] * (kind.count // 16)), bases)
    if kind.count == 32:
        return simd.emit_call(builder, "llvm.x86.avx2.pshuf.b", kind, table, nibbles)
    if HAS_AVX512:
        return simd.emit_call(builder, "llvm.x86.avx512.pshuf.b.512", kind, table, nibbles)
    halves = (simd.emit_shuffle(builder, nibbles, nibbles, list(range(i, i + 32))) for i in (0, 32))
    low, high = (_emit_high_bytes(builder, half, base) for half in halves)
    return simd.emit_shuffle(builder, low, high, list(range(64)))


def _emit_restored(
    builder: Any, codes: Value, header: Value, escapes: Value, first: int = 0, count: int = TILE_COLUMNS
) -> list[Value]:
    """Some lanes of a unit's four vectors."""
    kind = ir.VectorType(I16, count)
    plane = ir.VectorType(I8, 2 * count)

    def read(base: Value, vector: int, as_kind: Any = kind) -> Value:
        return simd.emit_read(builder, builder.gep(base, [I64(vector * TILE_COLUMNS + first)]), as_kind)

    restored = [cgutils.alloca_once(builder, kind) for _ in range(UNIT_DEPTH)]
    with builder.if_else(builder.icmp_signed(">=", header, I32(0)), likely=True) as (usual, escaped):
        with usual:
            both = read(codes, 2, plane)
            nibbles = (
                builder.and_(both, plane([15] * plane.count)),
                builder.lshr(both, plane([4] * plane.count)),
            )
            for index, place in enumerate(restored):
                high = _emit_high_bytes(builder, nibbles[index // 2], builder.trunc(header, I8))
                own = (
                    16 * group + 8 * (index % 2) + lane for group in range(count // 8) for lane in range(8)
                )
                lanes = [byte + half for byte in own for half in (0, plane.count)]
                shorts = simd.emit_shuffle(builder, read(codes, index // 2, plane), high, lanes)
                builder.store(builder.bitcast(shorts, kind), place)
        with escaped:
            row = builder.gep(
                escapes, [builder.mul(builder.zext(builder.not_(header), I64), I64(TILE_COLUMNS))]
            )
            simd.emit_prefetch(builder, builder.gep(row, [I64(2 * TILE_COLUMNS)]))
            for index, place in enumerate(restored):
                builder.store(read(codes, index) if index < 3 else read(row, 0), place)
    return [builder.load(place) for place in restored]


def _emit_prefetch(builder: Any, tile: Value, unit: Value, num_units: Value, lines: range) -> None:
    """One unit of another tile. As `unit` counts up, the tile is read as several streams at once."""
    stream_units = builder.udiv(builder.add(num_units, I64(_STREAMS - 1)), I64(_STREAMS))
    stream = builder.mul(builder.urem(unit, I64(_STREAMS)), stream_units)
    later = builder.mul(builder.add(stream, builder.udiv(unit, I64(_STREAMS))), I64(UNIT_SHORTS))
    for line in lines:
        simd.emit_prefetch(builder, builder.gep(tile, [builder.add(later, I64(line * TILE_COLUMNS))]))


@primitive(types.void, None, types.int64, types.int64)
def _prefetch_unit(builder: Any, kinds: Any, tile: Value, unit: Value, num_units: Value) -> None:
    _emit_prefetch(builder, tile, unit, num_units, range(3))


def _emit_direct_tile(builder: Any, rows: int, first: int, count: int, values: tuple[Value, ...]) -> None:
    """Carry on the sums of some columns, with weights that go straight from the registers into them."""
    x, codes, headers, escapes, ahead, num_units, out = values
    cells = [(row, column) for row in range(rows) for column in range(first, first + count, LANES)]
    places = {(row, column): builder.gep(out, [I64(row * TILE_COLUMNS + column)]) for row, column in cells}
    sums = {
        cell: cgutils.alloca_once_value(builder, simd.emit_read(builder, places[cell], FLOATS))
        for cell in cells
    }
    with cgutils.for_range(builder, num_units) as loop:
        lines = range(3) if count == TILE_COLUMNS else range(2, 3) if first else range(2)
        _emit_prefetch(builder, ahead, loop.index, num_units, lines)
        unit = builder.gep(codes, [builder.mul(loop.index, I64(UNIT_SHORTS))])
        header = builder.load(builder.gep(headers, [loop.index]))
        inputs = builder.gep(x, [builder.mul(loop.index, I64(UNIT_DEPTH))])
        for k, shorts in enumerate(_emit_restored(builder, unit, header, escapes, first, count)):
            words = builder.bitcast(shorts, ir.VectorType(I32, count // 2))
            weights = []
            for start in range(0, count // 2, BFLOAT16_PANEL // 2):
                lanes = list(range(start, start + BFLOAT16_PANEL // 2))
                weights += emit_widened(builder, simd.emit_shuffle(builder, words, words, lanes))
            for row, column in cells:
                left = simd.emit_splat(
                    builder, builder.load(builder.gep(inputs, [I64(row * ROW_STRIDE + k)]))
                )
                total = builder.load(sums[row, column])
                builder.store(
                    simd.emit_fma(builder, left, weights[(column - first) // LANES], total), sums[row, column]
                )
    for cell in cells:
        simd.emit_store(builder, places[cell], builder.load(sums[cell]))


@primitive(types.void, types.int64, None, None, None, None, None, types.int64, None)
def _direct_tile(builder: Any, kinds: Any, rows: Value, *values: Value) -> None:
    """For up to _FEW_ROWS rows. Sixteen registers hold the sums of only one panel at a time, past one row."""
    for height in range(1, _FEW_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            count = TILE_COLUMNS if height == 1 else BFLOAT16_PANEL
            for first in range(0, TILE_COLUMNS, count):
                _emit_direct_tile(builder, height, first, count, values)


def _emit_store(builder: Any, stage: Value, offset: Value, lanes: Value) -> None:
    builder.store(lanes, builder.bitcast(builder.gep(stage, [offset]), lanes.type.as_pointer()), align=2)


@primitive(types.void, None, types.int32, None, None, types.int64, None)
def _restore(builder: Any, kinds: Any, codes: Value, header: Value, escapes: Value, *values: Value) -> None:
    """Write a unit to its rows, from `k` on, of the stage's panels."""
    stage, k, _ = values
    for index, vector in enumerate(_emit_restored(builder, codes, header, escapes)):
        if kinds[5] != types.none:
            offset = index % 2 * _STAGE_DEPTH * LANES + index // 2 * TILE_COLUMNS
            _emit_store(builder, stage, builder.add(builder.mul(k, I64(LANES)), I64(offset)), vector)
            continue
        row = builder.mul(builder.add(k, I64(index)), I64(BFLOAT16_PANEL))
        for first in range(0, TILE_COLUMNS, BFLOAT16_PANEL):
            lanes = simd.emit_shuffle(builder, vector, vector, list(range(first, first + BFLOAT16_PANEL)))
            _emit_store(builder, stage, builder.add(row, I64(first * _STAGE_DEPTH)), lanes)


@routine
def product(
    x: Pointer,
    slab: int,
    rows: int,
    depth: int,
    codes: Pointer,
    headers: Pointer,
    escapes: Pointer,
    ahead: int,
    is_paired: bool | None,
    sums: Pointer,
    stage: Pointer,
) -> None:
    """sums[rows, 32] = x[rows, depth] @ one tile of weights. Each MAX_DEPTH of x starts `slab` further on.

    Meanwhile the tile that lies `ahead` units further on is prefetched. If `is_paired`, x is in bfloat16.
    """
    for line in range(0, depth // UNIT_DEPTH, LANES):
        simd.prefetch(headers, ahead + line)
    later = at(codes, ahead * UNIT_SHORTS)
    if is_paired is None and rows <= _FEW_ROWS and depth % UNIT_DEPTH == 0:
        for first in range(0, rows * TILE_COLUMNS, LANES):
            simd.store(sums, first, simd.splat(0.0))
        for first in range(0, depth, MAX_DEPTH):
            unit = first // UNIT_DEPTH
            own = at(codes, unit * UNIT_SHORTS)
            num_units = min(MAX_DEPTH, depth - first) // UNIT_DEPTH
            a = at(x, first // MAX_DEPTH * slab)
            _direct_tile(
                rows, a, own, at(headers, unit), escapes, at(later, unit * UNIT_SHORTS), num_units, sums
            )
        return
    # If the arithmetic is quick, memory is asked for while units are restored, and else during the
    # arithmetic.
    is_quick = is_paired is not None and (HAS_AMX or rows <= _FEW_ROWS)
    stage_depth = _SHORT_STAGE_DEPTH if is_quick else _STAGE_DEPTH
    panels = simd.as_shorts(stage)
    for first in range(0, depth, stage_depth):
        count = min(stage_depth, depth - first)
        first_unit = first // UNIT_DEPTH
        for index in range((count + UNIT_DEPTH - 1) // UNIT_DEPTH):
            unit = first_unit + index
            if is_quick:
                _prefetch_unit(later, unit, depth // UNIT_DEPTH)
            _restore(
                at(codes, unit * UNIT_SHORTS), headers[unit], escapes, panels, index * UNIT_DEPTH, is_paired
            )
        inputs = at(x, first // MAX_DEPTH * slab)
        wanted = at(later, first_unit * UNIT_SHORTS)
        if is_paired is None:
            a = at(inputs, first % MAX_DEPTH)
            multiply(a, rows, panels, _STAGE_DEPTH * LANES, count, sums, TILE_COLUMNS, first > 0, wanted)
        if is_paired is not None:
            a = at(inputs, first % MAX_DEPTH // 2)
            b = simd.as_words(stage)
            stride = _STAGE_DEPTH // 2 * LANES
            if HAS_AMX:
                amx.multiply(a, rows, b, stride, count // 2, sums, first > 0)
            elif is_quick:
                multiply(a, rows, b, stride, count // 2, sums, TILE_COLUMNS, first > 0, None)
            else:
                multiply(a, rows, b, stride, count // 2, sums, TILE_COLUMNS, first > 0, simd.as_words(wanted))


@primitive(types.void, None, types.int32, None, None)
def _restore_in_order(
    builder: Any, kinds: Any, codes: Value, header: Value, escapes: Value, out: Value
) -> None:
    for index, vector in enumerate(_emit_restored(builder, codes, header, escapes)):
        _emit_store(builder, out, I64(index * TILE_COLUMNS), vector)


@kernel
def embed(
    tokens: Array,
    codes: Array,
    headers: Array,
    escapes: Array,
    order: Array,
    first_id: int,
    num_ids: int,
    out: Array,
) -> None:
    unit = np.empty(_UNIT_WEIGHTS, np.uint16)
    for row in range(len(tokens)):
        index = tokens[row] - first_id
        tile = index // TILE_COLUMNS
        for k in range(out.shape[1]):
            if not 0 <= index < num_ids:
                out[row, k] = 0
                continue
            if k % UNIT_DEPTH == 0:
                _restore_in_order(codes[tile, k // UNIT_DEPTH], headers[tile, k // UNIT_DEPTH], escapes, unit)
            out[row, k] = simd.read(unit, order[k % UNIT_DEPTH, index % TILE_COLUMNS])
