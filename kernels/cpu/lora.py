"""Low-rank adapters. A work item is four rows of one unit, which it shrinks and then expands.

Each sum is one chain of fused multiply-adds, along the inputs or along the rank.
"""

import numpy as np

from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
from seriatim.kernels.cpu.router import group_pairs
from seriatim.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    at,
    fma,
    load,
    load_first,
    prefetch,
    splat,
    store,
    store_first,
)
from seriatim.kernels.lora import COLUMN_TILE

_ROWS = 4
_AHEAD = 1024  # Elements. A pass reads each adapter once, from memory.


def scratch_floats(ranks: int) -> int:
    return _ROWS * ranks


@routine
def _products(
    x: tuple[Pointer, ...], weights: Pointer, stride: int, depth: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Four rows, times 16 columns of weights whose rows lie `stride` apart."""
    first = second = third = fourth = splat(0.0)
    for k in range(depth):
        prefetch(weights, k * stride + _AHEAD)
        row = load(weights, k * stride)
        first = fma(splat(x[0][k]), row, first)
        second = fma(splat(x[1][k]), row, second)
        third = fma(splat(x[2][k]), row, third)
        fourth = fma(splat(x[3][k]), row, fourth)
    return first, second, third, fourth


@routine
def _add(target: Pointer, count: int, delta: Vector) -> None:
    before = load(target, 0) if count >= LANES else load_first(target, 0, count, 0.0)
    store_first(target, 0, count, before + delta)


@routine
def _run_item(
    x: Array,
    rows: Array,
    a: Array,
    b: Array,
    scales: Array,
    ranks: Array,
    tiles: Array,
    out: Array,
    low: Pointer,
) -> None:
    """With fewer than four rows, the last is computed again and not stored."""
    depth = x.shape[1]
    room = b.shape[1]
    total = len(scales)
    last = len(rows) - 1
    reuse = len(out) // len(x)
    inputs = (
        at(x, int64(rows[0]) // reuse * depth),
        at(x, int64(rows[min(1, last)]) // reuse * depth),
        at(x, int64(rows[min(2, last)]) // reuse * depth),
        at(x, int64(rows[last]) // reuse * depth),
    )
    for part in range(len(ranks)):
        for first in range(part * room, part * room + ranks[part], LANES):
            sums = _products(inputs, at(a, first * depth), LANES, depth)
            for row in range(_ROWS):
                store(low, row * total + first, sums[row] * load(scales, first))
    for tile in range(len(tiles)):
        part = int64(tiles[tile, 0])
        own = at(low, part * room)
        shrunk = (own, at(own, total), at(own, 2 * total), at(own, 3 * total))
        for column in range(tiles[tile, 1], tiles[tile, 2] if ranks[part] else 0, LANES):
            weights = at(b, tile * room * COLUMN_TILE + column - tiles[tile, 1])
            sums = _products(shrunk, weights, COLUMN_TILE, int64(ranks[part]))
            for row in range(len(rows)):
                _add(at(out, int64(rows[row]) * out.shape[1] + column), tiles[tile, 2] - column, sums[row])


@routine
def _run_share(
    x: Array,
    starts: Array,
    pairs: Array,
    a: Array,
    b: Array,
    scales: Array,
    ranks: Array,
    tiles: Array,
    out: Array,
    scratch: Array,
    share: int,
) -> None:
    """The items that begin in this thread's stretch of the pairs."""
    low = at(scratch, share * scratch.shape[1])
    for unit in range(len(starts) - 1):
        for start in range(starts[unit], starts[unit + 1], _ROWS):
            if start * len(scratch) // starts[-1] == share:
                rows = pairs[start : min(start + _ROWS, starts[unit + 1])]
                _run_item(x, rows, a[unit], b[unit], scales[unit], ranks[unit], tiles, out, low)


@kernel
def add_lora(
    x: Array,
    starts: Array,
    pairs: Array,
    a: Array,
    b: Array,
    scales: Array,
    ranks: Array,
    tiles: Array,
    out: Array,
    scratch: Array,
) -> None:
    for thread in prange(len(scratch)):
        _run_share(x, starts, pairs, a, b, scales, ranks, tiles, out, scratch, int64(thread))


@kernel
def group_by_adapter(
    slots: Array, ids: Array, first_expert: int, held: int, starts: Array, pairs: Array
) -> None:
    units = np.empty(ids.shape, np.int32)
    for token in range(len(ids)):
        for place in range(ids.shape[1]):
            expert = ids[token, place] - first_expert
            units[token, place] = (
                slots[token] * held + expert if slots[token] >= 0 and 0 <= expert < held else -1
            )
    group_pairs(units, 0, pairs, starts)
