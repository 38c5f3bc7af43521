"""The register tile behind every matrix product: up to 6 rows by 32 columns.

The right-hand matrix is held in panels of 16 columns, [panel, depth, 16]. Each output is one chain of
fused multiply-adds along the depth, so the tile's shape, which follows the row count, changes no bit.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from seriatim.kernels.cpu import simd
from seriatim.kernels.cpu.jit import routine
from seriatim.kernels.cpu.simd import FLOATS, I32, I64, LANES, Pointer, Value, primitive

TILE_ROWS = 6
TILE_COLUMNS = 2 * LANES
_CACHE_LINE_BITS = 512


def _emit_panel_row(builder: Any, dtype: Any, pointer: Value) -> Value:
    if dtype != simd.BFLOAT16:
        return simd.emit_load(builder, dtype, pointer)
    # Columns c and c + 8 share a word, so one shift and one mask widen all sixteen.
    pairs = ir.VectorType(I32, LANES // 2)
    words = simd.emit_read(builder, pointer, pairs)
    low = builder.shl(words, pairs([16] * pairs.count))
    high = builder.and_(words, pairs([-65536] * pairs.count))
    return builder.bitcast(simd.emit_shuffle(builder, low, high, list(range(LANES))), FLOATS)


def _tile(rows: int, panels: int) -> Callable[..., None]:
    """Generate the loop for `rows` by `panels` accumulators."""
    size = types.int64

    @primitive(types.void, None, size, None, size, size, None, size, types.boolean, None, size)
    def tile(builder: Any, kinds: Any, *values: Value) -> None:
        a, a_stride, b, panel_stride, depth, c, c_stride, accumulate, ahead, pace = values

        def step(base: Value, count: int | Value, stride: Value) -> Value:
            return builder.gep(base, [builder.mul(I64(count) if isinstance(count, int) else count, stride)])

        cells = [(row, panel) for row in range(rows) for panel in range(panels)]
        outputs = {(r, p): step(step(c, r, c_stride), p, I64(LANES)) for r, p in cells}
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for cell in cells}
        with builder.if_then(accumulate):
            for cell in cells:
                builder.store(simd.emit_read(builder, outputs[cell], FLOATS), sums[cell])

        dtype = kinds[2].dtype
        with cgutils.for_range(builder, depth) as loop:
            k = loop.index
            for offset in range(0, panels * LANES, _CACHE_LINE_BITS // dtype.bitwidth):
                simd.emit_prefetch(builder, builder.gep(step(ahead, k, pace), [I64(offset)]))
            right = [
                _emit_panel_row(builder, dtype, step(step(b, p, panel_stride), k, I64(LANES)))
                for p in range(panels)
            ]
            for r in range(rows):
                left = simd.emit_splat(builder, builder.load(builder.gep(step(a, r, a_stride), [k])))
                for p in range(panels):
                    builder.store(
                        simd.emit_fma(builder, left, right[p], builder.load(sums[r, p])), sums[r, p]
                    )

        for cell in cells:
            simd.emit_store(builder, outputs[cell], builder.load(sums[cell]))

    return tile


_1x32, _2x32 = _tile(1, 2), _tile(2, 2)
_3x16, _4x16, _5x16, _6x16 = _tile(3, 1), _tile(4, 1), _tile(5, 1), _tile(6, 1)


@routine
def multiply(
    a: Pointer,
    a_stride: int,
    rows: int,
    b: Pointer,
    panel_stride: int,
    depth: int,
    c: Pointer,
    c_stride: int,
    accumulate: bool,
    ahead: Pointer,
) -> None:
    """c[rows, 32] = a[rows, depth] @ two panels of b, starting from c itself if `accumulate`.

    Meanwhile the two panels at `ahead` are prefetched, at an even pace over all the rows.
    """
    pace = -(-LANES // -(-rows // TILE_ROWS))
    for first in range(0, rows, TILE_ROWS):
        count = min(TILE_ROWS, rows - first)
        x, y = simd.at(a, first * a_stride), simd.at(c, first * c_stride)
        if count == 1:
            _1x32(x, a_stride, b, panel_stride, depth, y, c_stride, accumulate, ahead, 2 * pace)
            continue
        if count == 2:
            _2x32(x, a_stride, b, panel_stride, depth, y, c_stride, accumulate, ahead, 2 * pace)
            continue
        for panel in range(2):
            w, z = simd.at(b, panel * panel_stride), simd.at(y, panel * LANES)
            if count == 6:
                _6x16(x, a_stride, w, panel_stride, depth, z, c_stride, accumulate, ahead, pace)
            elif count == 5:
                _5x16(x, a_stride, w, panel_stride, depth, z, c_stride, accumulate, ahead, pace)
            elif count == 4:
                _4x16(x, a_stride, w, panel_stride, depth, z, c_stride, accumulate, ahead, pace)
            else:
                _3x16(x, a_stride, w, panel_stride, depth, z, c_stride, accumulate, ahead, pace)
            ahead = simd.at(ahead, depth * pace)
