"""The register tile behind every matrix product: some rows by 32 columns.

The right-hand matrix is held in panels of columns, [panel, depth, columns]. Each output is one chain of fused
multiply-adds along the depth, so the tile's shape, which follows the CPU and the row count, changes no bit.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen

from seriatim.kernels.cpu import simd
from seriatim.kernels.cpu.jit import routine
from seriatim.kernels.cpu.simd import FLOATS, I32, I64, LANES, Pointer, Value, primitive

_FEATURES = (
    codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)
# AVX-512's registers hold 24 vectors of sums. Those of AVX2 and NEON hold 6.
_IS_WIDE = "+avx512f" in _FEATURES
_HEIGHTS = (12, 8, 6, 4, 3, 2, 1) if _IS_WIDE else (6, 5, 4, 3, 2, 1)
TILE_ROWS = _HEIGHTS[0]
TILE_COLUMNS = 2 * LANES
# In a bfloat16 panel, a word holds a column of each half, so that one shift and one mask widen a whole row.
BFLOAT16_PANEL = TILE_COLUMNS if _IS_WIDE else LANES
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


def _step(builder: Any, base: Value, count: int | Value, stride: int | Value = 1) -> Value:
    factors = (I64(each) if isinstance(each, int) else each for each in (count, stride))
    return builder.gep(base, [builder.mul(*factors)])


def _emit_right(builder: Any, dtype: Any, b: Value, stride: Value, k: Value, panels: int) -> list[Value]:
    """Row k of the right-hand matrix, widened."""
    width = BFLOAT16_PANEL if dtype == simd.BFLOAT16 else LANES
    vectors = []
    for panel in range(panels * LANES // width):
        pointer = _step(builder, _step(builder, b, panel, stride), k, width)
        simd.emit_prefetch(builder, _step(builder, pointer, _NEAR_ROWS, width), level=1)
        if dtype != simd.BFLOAT16:
            vectors.append(simd.emit_load(builder, dtype, pointer))
            continue
        pairs = ir.VectorType(I32, width // 2)
        words = simd.emit_read(builder, pointer, pairs)
        low = builder.shl(words, pairs([16] * pairs.count))
        high = builder.and_(words, pairs([-65536] * pairs.count))
        for first in range(0, width, LANES):
            lanes = simd.emit_shuffle(builder, low, high, list(range(first, first + LANES)))
            vectors.append(builder.bitcast(lanes, FLOATS))
    return vectors


def _emit_tile(builder: Any, kinds: Any, rows: int, panels: int, values: list[Value]) -> None:
    a, b, panel_stride, depth, c, c_stride, accumulate, ahead, pace = values
    cells = [(row, panel) for row in range(rows) for panel in range(panels)]
    outputs = {(r, p): _step(builder, _step(builder, c, r, c_stride), p, LANES) for r, p in cells}
    sums = {cell: cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for cell in cells}
    with builder.if_then(accumulate):
        for cell in cells:
            builder.store(simd.emit_read(builder, outputs[cell], FLOATS), sums[cell])

    dtype = kinds[2].dtype
    with cgutils.for_range(builder, depth) as loop:
        k = loop.index
        if kinds[8] != types.none:
            streams = I64(_STREAMS if rows <= _STREAMING_ROWS else 1)
            stream = builder.mul(builder.urem(k, streams), builder.udiv(depth, streams))
            place = _step(builder, ahead, builder.add(stream, builder.udiv(k, streams)), pace)
            for offset in range(0, panels * LANES, _LINE_BITS // dtype.bitwidth):
                simd.emit_prefetch(builder, _step(builder, place, offset))
        right = _emit_right(builder, dtype, b, panel_stride, k, panels)
        for r in range(rows):
            left = simd.emit_splat(builder, builder.load(_step(builder, _step(builder, a, k), r, ROW_STRIDE)))
            for p in range(panels):
                builder.store(simd.emit_fma(builder, left, right[p], builder.load(sums[r, p])), sums[r, p])

    for cell in cells:
        simd.emit_store(builder, outputs[cell], builder.load(sums[cell]))


_SIZE = types.int64


@primitive(_SIZE, _SIZE, None, None, _SIZE, _SIZE, None, _SIZE, types.boolean, None, _SIZE, _SIZE)
def _tallest_tile(builder: Any, kinds: Any, rows: Value, *values: Value) -> Value:
    """Do as many of the rows as one tile can, and return how many."""
    a, b, panel_stride, depth, c, c_stride, accumulate, ahead, pace, lead = values
    done = cgutils.alloca_once_value(builder, I64(0))
    after = builder.append_basic_block()
    for height in _HEIGHTS:
        with builder.if_then(builder.icmp_signed(">=", rows, I64(height))):
            panels = 2 if _IS_WIDE or height <= 2 else 1
            own_pace = builder.mul(pace, I64(panels))
            with cgutils.for_range(builder, I64(2 // panels)) as turn:
                w = _step(builder, b, turn.index, panel_stride)
                z = _step(builder, c, turn.index, LANES)
                early = ahead
                if kinds[8] != types.none:
                    passed = builder.add(lead, builder.mul(turn.index, pace))
                    early = _step(builder, ahead, passed, depth)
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
