"""How work is cut up for a GPU and a batch. Only rows and columns are cut, so no choice here moves a bit."""

from dataclasses import dataclass, replace
from functools import cache

from seriatim.kernels.triton.attention import KV_TILE
from seriatim.kernels.triton.four_bit import PACKED_TILE
from seriatim.kernels.triton.linear import K_TILE


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@dataclass(frozen=True)
class Chip:
    """What the kernels need to know of a GPU."""

    capability: int  # 90 for sm_90.
    multiprocessors: int
    shared_bytes: int  # The most that one program may use.
    driver: int = 13000  # The newest CUDA that its driver supports, here 13.0.

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_pdl(self) -> bool:
        return self.capability >= 90 and self.driver >= 12030  # An older driver cannot put it in a graph.


@dataclass(frozen=True)
class LinearTile:
    """One program's share of a matmul, and how it is compiled."""

    rows: int
    columns: int
    warps: int
    stages: int
    unroll: int = 1  # K tiles in a stage.
    persistent: bool = False

    @property
    def registers(self) -> int | None:
        """Left alone, ptxas spills from a short tile to fit more programs than shared memory would hold."""
        return 255 if self.rows <= 32 else None

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}{' persistent' if self.persistent else ''}"


@dataclass(frozen=True)
class AttentionTile:
    """One program's query rows, and how it is compiled."""

    rows: int
    warps: int
    stages: int


# Each matmul's tiles, largest first. Until they have been timed, the first is taken that gives a
# multiprocessor as many programs as it lists. Wide tiles read the least. Narrow ones spread a few rows'
# weights over the whole GPU, with long stages to keep loads in flight. The others must agree with the last.
TILES = {
    "linear": {
        LinearTile(128, 256, warps=8, stages=4, persistent=True): 1.4,
        LinearTile(128, 256, warps=8, stages=4): 0.7,
        LinearTile(128, 128, warps=8, stages=5, persistent=True): 1.4,
        LinearTile(128, 128, warps=8, stages=4): 0.7,
        LinearTile(128, 64, warps=4, stages=4): 0.7,
        LinearTile(64, 128, warps=4, stages=4): 1.4,
        LinearTile(64, 64, warps=4, stages=4, unroll=2): 0.7,
        LinearTile(64, 32, warps=4, stages=4, unroll=2): 0.7,
        LinearTile(32, 64, warps=4, stages=4, unroll=2): 1.4,
        LinearTile(32, 32, warps=4, stages=7, unroll=2): 0.7,
        LinearTile(16, 64, warps=4, stages=4, unroll=2): 1.9,
        LinearTile(16, 32, warps=4, stages=5, unroll=4): 0.7,
        LinearTile(16, 16, warps=2, stages=5, unroll=4): 0.0,
    },
    # In the others, a tile's columns are the product's tall side.
    "experts": {
        LinearTile(128, 128, warps=8, stages=3): 0.7,
        LinearTile(64, 128, warps=8, stages=4): 0.7,
        LinearTile(64, 64, warps=4, stages=4): 0.7,
        LinearTile(32, 128, warps=8, stages=4): 1.4,
        LinearTile(32, 64, warps=4, stages=4, unroll=2): 0.7,
        LinearTile(16, 128, warps=8, stages=4): 2.8,
        LinearTile(16, 64, warps=4, stages=4, unroll=2): 0.7,
        LinearTile(16, 32, warps=2, stages=4, unroll=2): 0.0,
    },
    "four-bit": {
        LinearTile(128, 128, warps=8, stages=4): 0.7,
        LinearTile(64, 128, warps=8, stages=4): 0.7,
        LinearTile(64, 64, warps=4, stages=4): 0.7,
        LinearTile(32, 128, warps=8, stages=4): 1.4,
        LinearTile(32, 64, warps=4, stages=5): 0.7,
        LinearTile(16, 128, warps=8, stages=5): 2.8,
        LinearTile(16, 64, warps=4, stages=7): 0.7,
        LinearTile(16, 32, warps=2, stages=8): 0.0,
    },
    "eight-bit": {
        LinearTile(128, 128, warps=8, stages=4): 0.7,
        LinearTile(64, 128, warps=8, stages=4): 0.7,
        LinearTile(64, 64, warps=4, stages=4): 0.7,
        LinearTile(32, 128, warps=8, stages=4): 1.4,
        LinearTile(32, 64, warps=4, stages=5): 0.7,
        LinearTile(16, 128, warps=8, stages=4): 2.8,
        LinearTile(16, 64, warps=4, stages=6): 0.7,
        LinearTile(16, 32, warps=2, stages=8): 0.0,
    },
}
FLOAT32_TILE = LinearTile(32, 32, warps=4, stages=2)  # Tensor cores would round float32 inputs.
_EPILOGUE_BYTES = 1024
_CODE_BITS = {"four-bit": 4, "eight-bit": 8}


def stage_bytes(kernel: str, tile: LinearTile) -> int:
    if bits := _CODE_BITS.get(kernel):
        return int(PACKED_TILE.value * (16 * tile.rows + bits * tile.columns) // 8 + 16 * tile.columns)
    return int((tile.rows + tile.columns) * tile.unroll * K_TILE.value * 2)


def fitted(kernel: str, tile: LinearTile, chip: Chip) -> LinearTile | None:
    """The tile with as many of its stages as shared memory holds, unless that is too few to hide a load."""
    if tile.persistent and not chip.has_tma:
        return None
    if kernel in _CODE_BITS and tile.rows > 64 and 100 <= chip.capability < 120:
        return (
            None  # Triton 3.7 gives each of a turn's four products a sum in tensor memory, which overflows.
        )
    stages = most_stages(kernel, tile, chip)
    return replace(tile, stages=stages) if stages >= 3 else None


def most_stages(kernel: str, tile: LinearTile, chip: Chip, float32_out: bool = False) -> int:
    room = chip.shared_bytes - _EPILOGUE_BYTES
    if tile.persistent:  # The stages are in use while a tile is stored, so that takes memory of its own.
        room -= tile.rows * tile.columns * (4 if float32_out else 1 if chip.capability == 90 else 2)
    return min(tile.stages, room // stage_bytes(kernel, tile))


def _attention_tile(chip: Chip, rows: int, warps: int, dims: int, element_bytes: int) -> AttentionTile:
    query_bytes = rows * dims * element_bytes
    tile_bytes = 2 * int(KV_TILE.value) * dims * element_bytes
    room = chip.shared_bytes - _EPILOGUE_BYTES - query_bytes - rows * int(KV_TILE.value) * element_bytes
    return AttentionTile(rows, warps, 3 if room >= 3 * tile_bytes else 2 if room >= tile_bytes else 1)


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
