"""How work is cut up for a GPU and a batch. Only rows and columns are cut, so no choice here moves a bit."""

from dataclasses import dataclass, replace
from functools import cache

from seriatim.kernels.triton.attention import KV_TILE
from seriatim.kernels.triton.linear import K_TILE


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@dataclass(frozen=True)
class Chip:
    capability: int  # 90 for sm_90.
    multiprocessors: int
    shared_bytes: int  # The most that one program may use.


@dataclass(frozen=True)
class LinearTile:
    rows: int
    columns: int
    warps: int
    stages: int
    unroll: int = 1  # K tiles in a stage.


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    warps: int
    stages: int


# Largest first, each with the programs that it must give a multiprocessor to be chosen. Wide tiles read the
# least. Narrow ones spread a few rows' weights over the whole GPU, with long stages to keep loads in flight.
LINEAR_TILES = {
    LinearTile(128, 256, warps=8, stages=4): 0.7,
    LinearTile(128, 128, warps=8, stages=4): 0.7,
    LinearTile(128, 64, warps=4, stages=4): 0.7,
    LinearTile(64, 128, warps=4, stages=4): 1.4,
    LinearTile(64, 64, warps=4, stages=4, unroll=2): 0.7,
    LinearTile(64, 32, warps=4, stages=4, unroll=2): 0.7,
    LinearTile(32, 64, warps=4, stages=4, unroll=2): 1.4,
    LinearTile(32, 32, warps=4, stages=4, unroll=4): 0.7,
    LinearTile(16, 64, warps=4, stages=4, unroll=2): 1.9,
    LinearTile(16, 32, warps=4, stages=5, unroll=4): 0.7,
    LinearTile(16, 16, warps=2, stages=5, unroll=4): 0.0,
}
_FLOAT32_TILE = LinearTile(32, 32, warps=4, stages=2)  # Tensor cores would round float32 inputs.
_EPILOGUE_BYTES = 1024


def fitted(tile: LinearTile, chip: Chip) -> LinearTile | None:
    """The tile with as many of its stages as shared memory holds, unless that is too few to hide a load."""
    stage_bytes = (tile.rows + tile.columns) * tile.unroll * K_TILE.value * 2
    stages = min(tile.stages, (chip.shared_bytes - _EPILOGUE_BYTES) // stage_bytes)
    return replace(tile, stages=stages) if stages >= 3 else None


def _first_that_suits(
    table: dict[LinearTile, float], chip: Chip, rows: int, columns: int, matrices: int = 1
) -> LinearTile:
    for listed, fill in table.items():
        programs = matrices * -(-rows // listed.rows) * -(-columns // listed.columns)
        suits = listed.rows <= max(rows, 16) and programs >= fill * chip.multiprocessors
        if suits and (tile := fitted(listed, chip)):
            return tile
    raise ValueError(f"no linear tile fits {chip}")


@cache
def linear_tile(chip: Chip, row_bucket: int, columns: int, element_bytes: int) -> LinearTile:
    """`row_bucket` is a power of two, so a pass at each of those meets every tile that serving will."""
    if element_bytes == 4:
        return _FLOAT32_TILE
    return _first_that_suits(LINEAR_TILES, chip, row_bucket, columns)


# For experts and four-bit weights, in the same form. A tile's columns are the product's tall side.
GROUPED_TILES = {
    LinearTile(128, 128, warps=8, stages=3): 0.7,
    LinearTile(64, 128, warps=8, stages=4): 0.7,
    LinearTile(64, 64, warps=4, stages=4): 0.7,
    LinearTile(32, 128, warps=8, stages=4): 1.4,
    LinearTile(32, 64, warps=4, stages=4, unroll=2): 0.7,
    LinearTile(16, 128, warps=8, stages=4): 2.8,
    LinearTile(16, 64, warps=4, stages=4, unroll=2): 0.7,
    LinearTile(16, 32, warps=2, stages=4, unroll=2): 0.0,
}


@cache
def grouped_tile(
    chip: Chip, num_pairs: int, held: int, num_experts: int, columns: int, element_bytes: int
) -> LinearTile:
    """For `held` of `num_experts` experts, with the pairs of a power of two of tokens spread evenly."""
    if element_bytes == 4:
        return _FLOAT32_TILE
    rows, busy = -(-num_pairs // num_experts), min(held, -(-num_pairs * held // num_experts))
    return _first_that_suits(GROUPED_TILES, chip, rows, columns, busy)


def _attention_tile(chip: Chip, rows: int, warps: int, dims: int, element_bytes: int) -> AttentionTile:
    query_bytes, stage_bytes = rows * dims * element_bytes, 2 * int(KV_TILE.value) * dims * element_bytes
    room = chip.shared_bytes - _EPILOGUE_BYTES - query_bytes - rows * int(KV_TILE.value) * element_bytes
    # Loads go through the block table, so Triton spends two stages on each tile that it fetches ahead.
    return AttentionTile(rows, warps, 5 if room >= 3 * stage_bytes else 3 if room >= stage_bytes else 1)


@cache
def prefill_tile(chip: Chip, dims: int, element_bytes: int) -> AttentionTile:
    """Each row holds two accumulators in registers, which is what bounds a tile's height."""
    if element_bytes == 4:
        return _attention_tile(chip, 32, 8, dims, element_bytes)
    return _attention_tile(chip, 128 if dims <= 128 else 32, 8, dims, element_bytes)


@cache
def decode_tile(chip: Chip, group: int, dims: int, element_bytes: int) -> AttentionTile:
    return _attention_tile(chip, max(16, power_of_two(group)), 4, dims, element_bytes)


def decode_lanes(chip: Chip, programs: int, max_splits: int) -> int:
    """How many programs share one token's splits: enough to fill the GPU, and a few for a long straggler."""
    return min(max_splits, max(4, 4 * chip.multiprocessors // programs))
