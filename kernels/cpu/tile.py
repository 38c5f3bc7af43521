"""The register tile behind every matrix product: some rows by 32 columns.

The right-hand matrix is held in panels of columns, [panel, depth, columns]. Each output is one chain of fused
multiply-adds along the depth, so the tile's shape, which follows the CPU and the row count, changes no bit.

A right-hand matrix of uint32 holds pairs of bfloat16 along the depth, and so then does the left-hand one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from seriatim.kernels.cpu import simd
from seriatim.kernels.cpu.features import HAS_AVX512, HAS_AVX512_BF16
from seriatim.kernels.cpu.jit import routine
from seriatim.kernels.cpu.simd import FLOATS, I32, I64, LANES, WORDS, Pointer, Value, primitive

# AVX-512's registers hold 24 vectors of sums. Those of AVX2 and NEON hold 6.
IS_WIDE = HAS_AVX512
HEIGHTS = (12, 8, 6, 4, 3, 2, 1) if IS_WIDE else (6, 5, 4, 3, 2, 1)
TILE_ROWS = HEIGHTS[0]
TILE_COLUMNS = 2 * LANES
# In a bfloat16 panel, a word holds a column of each half, so that one shift and one mask widen a whole row.
BFLOAT16_PANEL = TILE_COLUMNS if IS_WIDE else LANES
# The left-hand rows are always this far apart, so one register addresses all of them. The odd 80 keeps
# them out of each other's cache sets.
MAX_DEPTH = 2048
ROW_STRIDE = MAX_DEPTH + 80

_LINE_BITS = 512
_NEAR_ROWS = 8
# A core reads memory faster from several pages at once than from one. A taller tile has no time to spare
# for the addresses, and no need.
_STREAMS = 4
_STREAMING_ROWS = 4


def emit_step(builder: Any, base: Value, count: int | Value, stride: int | Value = 1) -> Value:
    factors = (I64(each) if isinstance(each, int) else each for each in (count, stride))
    return builder.gep(base, [builder.mul(*factors)])


def _emit_right(builder: Any, dtype: Any, b: Value, stride: Value, k: Value, panels: int) -> list[Value]:
    """Row k of the right-hand matrix, widened."""
    width = BFLOAT16_PANEL if dtype == simd.BFLOAT16 else LANES
    vectors = []
    for panel in range(panels * LANES // width):
        pointer = emit_step(builder, emit_step(builder, b, panel, stride), k, width)
        simd.emit_prefetch(builder, emit_step(builder, pointer, _NEAR_ROWS, width), level=1)
        if dtype == simd.BFLOAT16:
            vectors += emit_widened(builder, simd.emit_read(builder, pointer, ir.VectorType(I32, width // 2)))
        else:
            vectors.append(simd.emit_load(builder, dtype, pointer))
    return vectors


def emit_widened(builder: Any, words: Value) -> list[Value]:
    """One row of a bfloat16 panel, as float32."""
    low = builder.shl(words, words.type([16] * words.type.count))
    high = builder.and_(words, words.type([-65536] * words.type.count))
    return [
        builder.bitcast(simd.emit_shuffle(builder, low, high, list(range(first, first + LANES))), FLOATS)
        for first in range(0, BFLOAT16_PANEL, LANES)
    ]


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


def _emit_pair_dot(builder: Any, left: Value, right: Value, total: Value) -> Value:
    """total + both products of each lane's pair. A CPU without the instruction does what its manual says."""
    if HAS_AVX512_BF16:
        operands = (builder.bitcast(each, ir.VectorType(_Bfloat(), 2 * LANES)) for each in (left, right))
        return simd.emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *operands)
    for shift in (0, 16):
        words = (builder.shl(builder.bitcast(each, WORDS), WORDS([shift] * LANES)) for each in (left, right))
        halves = (builder.bitcast(builder.and_(each, WORDS([-65536] * LANES)), FLOATS) for each in words)
        total = simd.emit_fma(builder, next(halves), next(halves), total)
    return total


def _emit_tile(builder: Any, kinds: Any, rows: int, panels: int, values: list[Value]) -> None:
    a, b, panel_stride, depth, c, c_stride, accumulate, ahead, pace = values
    cells = [(row, panel) for row in range(rows) for panel in range(panels)]
    outputs = {(r, p): emit_step(builder, emit_step(builder, c, r, c_stride), p, LANES) for r, p in cells}
    sums = {cell: cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for cell in cells}
    with builder.if_then(accumulate):
        for cell in cells:
            builder.store(simd.emit_read(builder, outputs[cell], FLOATS), sums[cell])

    dtype = kinds[2].dtype
    add_product = _emit_pair_dot if dtype == types.uint32 else simd.emit_fma
    with cgutils.for_range(builder, depth) as loop:
        k = loop.index
        if kinds[8] != types.none:
            streams = I64(_STREAMS if rows <= _STREAMING_ROWS else 1)
            stream = builder.mul(builder.urem(k, streams), builder.udiv(depth, streams))
            place = emit_step(builder, ahead, builder.add(stream, builder.udiv(k, streams)), pace)
            for offset in range(0, panels * LANES, _LINE_BITS // dtype.bitwidth):
                simd.emit_prefetch(builder, emit_step(builder, place, offset))
        right = _emit_right(builder, dtype, b, panel_stride, k, panels)
        for r in range(rows):
            left = simd.emit_splat(
                builder, builder.load(emit_step(builder, emit_step(builder, a, k), r, ROW_STRIDE))
            )
            for p in range(panels):
                builder.store(add_product(builder, left, right[p], builder.load(sums[r, p])), sums[r, p])

    for cell in cells:
        simd.emit_store(builder, outputs[cell], builder.load(sums[cell]))


_SIZE = types.int64


@primitive(_SIZE, _SIZE, None, None, _SIZE, _SIZE, None, _SIZE, types.boolean, None, _SIZE, _SIZE)
def _tallest_tile(builder: Any, kinds: Any, rows: Value, *values: Value) -> Value:
    """Do as many of the rows as one tile can, and return how many."""
    a, b, panel_stride, depth, c, c_stride, accumulate, ahead, pace, lead = values
    done = cgutils.alloca_once_value(builder, I64(0))
    after = builder.append_basic_block()
    for height in HEIGHTS:
        with builder.if_then(builder.icmp_signed(">=", rows, I64(height))):
            panels = 2 if IS_WIDE or height <= 2 else 1
            own_pace = builder.mul(pace, I64(panels))
            with cgutils.for_range(builder, I64(2 // panels)) as turn:
                w = emit_step(builder, b, turn.index, panel_stride)
                z = emit_step(builder, c, turn.index, LANES)
                early = ahead
                if kinds[8] != types.none:
                    passed = builder.add(lead, builder.mul(turn.index, pace))
                    early = emit_step(builder, ahead, passed, depth)
                own = [a, w, panel_stride, depth, z, c_stride, accumulate, early, own_pace]
                _emit_tile(builder, kinds, height, panels, own)
            builder.store(I64(height), done)
            builder.branch(after)
    builder.branch(after)
    builder.position_at_end(after)
    return builder.load(done)


@routine
def multiply(
    a: Pointer,
    rows: int,
    b: Pointer,
    panel_stride: int,
    depth: int,
    c: Pointer,
    c_stride: int,
    accumulate: bool,
    ahead: Pointer | None,
) -> None:
    """c[rows, 32] = a[rows, depth] @ 32 columns of b, starting from c itself if `accumulate`.

    Meanwhile as much at `ahead` is prefetched, at an even pace over all the rows.
    """
    pace = 0 if ahead is None else -(-LANES // -(-rows // TILE_ROWS))
    first = lead = 0
    while first < rows:
        x = simd.at(a, first * ROW_STRIDE)
        y = simd.at(c, first * c_stride)
        first += _tallest_tile(
            rows - first, x, b, panel_stride, depth, y, c_stride, accumulate, ahead, pace, lead
        )
        lead += 2 * pace
        if lead >= TILE_COLUMNS:  # A last, short tile has nothing left to fetch.
            lead = pace = 0
