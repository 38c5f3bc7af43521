"""Low-rank adapters. There is one tile for any batch, and the inputs are split by the layer's shape alone."""

import triton
import triton.language as tl

from seriatim.kernels.lora import COLUMN_TILE, RANK_TILE
from seriatim.kernels.triton.dependent_launch import wait_for_inputs
from seriatim.kernels.triton.grouped import _find_block

ROWS = tl.constexpr(16)
SPLIT = tl.constexpr(1024)  # Inputs, so that a few rows still spread over the GPU.
_K_TILE = tl.constexpr(128)
_RANKS = tl.constexpr(RANK_TILE)
_COLUMNS = tl.constexpr(COLUMN_TILE)


@triton.jit(do_not_specialize=["num_rows"])
def lora_shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    starts: tl.tensor,
    pairs: tl.tensor,
    partials: tl.tensor,
    num_rows: int,
    num_units: int,
    inputs: int,
    x_stride: int,
    REUSE: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    UNITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is blocks of rows, panels of ranks, and splits. `partials` is [splits, rows, all ranks]."""
    wait_for_inputs(PDL)
    unit, first, end = _find_block(starts, tl.program_id(0), num_units, ROWS, UNITS)
    column = tl.program_id(1) * _RANKS
    if first >= end:
        return
    if column % MAX_RANK >= tl.load(ranks + unit * PARTS + column // MAX_RANK):
        return
    live = (first + tl.arange(0, ROWS) < end)[:, None]
    rows = tl.load(pairs + first + tl.arange(0, ROWS)[:, None], live, 0).to(tl.int64)
    lanes = tl.arange(0, _RANKS)[None, :]
    a += (unit * PARTS * MAX_RANK + column) * inputs
    total = tl.zeros((ROWS, _RANKS), tl.float32)
    begin = tl.program_id(2) * SPLIT
    for start in range(begin, tl.minimum(begin + SPLIT, inputs), _K_TILE):
        ks = start + tl.arange(0, _K_TILE)
        values = tl.load(x + rows // REUSE * x_stride + ks[None, :], live & (ks < inputs)[None, :], 0.0)
        weights = tl.load(a + ks[:, None] * _RANKS + lanes, (ks < inputs)[:, None], 0.0)
        total = tl.dot(values, weights, total, input_precision="ieee")
    tl.store(
        partials + (tl.program_id(2) * num_rows + rows) * (PARTS * MAX_RANK) + column + lanes, total, live
    )


@triton.jit(do_not_specialize=["num_rows"])
def lora_expand(
    partials: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    starts: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    num_units: int,
    num_splits: int,
    out_stride: int,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    UNITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is blocks of rows, and tiles of columns. The splits are added in order."""
    wait_for_inputs(PDL)
    unit, first, end = _find_block(starts, tl.program_id(0), num_units, ROWS, UNITS)
    tile = tl.program_id(1)
    part = tl.load(tiles + 3 * tile)
    rank = tl.load(ranks + unit * PARTS + part)
    if (first >= end) | (rank == 0):
        return
    live = (first + tl.arange(0, ROWS) < end)[:, None]
    rows = tl.load(pairs + first + tl.arange(0, ROWS)[:, None], live, 0).to(tl.int64)
    columns = tl.arange(0, _COLUMNS)[None, :]
    b += (unit * tl.num_programs(1) + tile) * MAX_RANK * _COLUMNS
    total = tl.zeros((ROWS, _COLUMNS), tl.float32)
    for start in range(0, rank, _RANKS):
        ks = start + tl.arange(0, _RANKS)
        own = part * MAX_RANK + ks[None, :]
        low = tl.zeros((ROWS, _RANKS), tl.float32)
        for split in range(num_splits):
            low += tl.load(partials + (split * num_rows + rows) * (PARTS * MAX_RANK) + own, live, 0.0)
        weights = tl.load(b + ks[:, None] * _COLUMNS + columns)
        low *= tl.load(scales + unit * PARTS * MAX_RANK + own)
        total = tl.dot(low.to(weights.dtype), weights, total, input_precision="ieee")
    outputs = tl.load(tiles + 3 * tile + 1) + columns
    written = live & (outputs < tl.load(tiles + 3 * tile + 2))
    places = out + rows * out_stride + outputs
    sums = tl.load(places, written, 0.0).to(tl.float32) + total
    tl.debug_barrier()  # Several threads may have loaded an element that one of them stores.
    tl.store(places, sums, written)


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def adapter_units(
    slots: tl.tensor,
    ids: tl.tensor,
    units: tl.tensor,
    num_pairs: int,
    first_expert: int,
    held: int,
    K: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots + at // K, at < num_pairs, -1)
    expert = tl.load(ids + at, at < num_pairs, 0) - first_expert
    is_adapted = (slot >= 0) & (expert >= 0) & (expert < held)
    tl.store(units + at, tl.where(is_adapted, slot * held + expert, -1), at < num_pairs)
