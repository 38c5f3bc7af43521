"""The tiles that one worker may use, and which of them each matmul gets."""

from typing import NamedTuple

from seriatim.kernels.triton import tiles
from seriatim.kernels.triton.tiles import AttentionTile, Chip, LinearTile, power_of_two


class Matmul(NamedTuple):
    """A kind of matmul at a size of batch: all that its best tile depends on."""

    kernel: str  # A key of `TILES`.
    weights: str  # Their format, as far as it changes the compiled code.
    tokens: int  # A power of two, so that a pass at each of those meets every tile that serving will.
    columns: int
    depth: int
    gate: str = ""
    float32_out: bool = False
    is_aligned: bool = True  # As TMA needs its operands to be.
    # A dense layer has no experts.
    num_experts: int = 0
    held_experts: int = 1
    per_token: int = 1

    @property
    def tallest(self) -> int:
        """The most rows that a tile has use for. Experts get room for more than their even share."""
        if not self.num_experts:
            return max(16, self.tokens)
        return max(16, power_of_two(min(self.tokens, 3 * self._even_rows // 2)))

    @property
    def _even_rows(self) -> int:
        return -(-self.tokens * self.per_token // max(1, self.num_experts))

    def count_programs(self, tile: LinearTile) -> int:
        """Those that have work, if the experts share the tokens evenly."""
        pairs = -(-self.tokens * self.per_token * self.held_experts // max(1, self.num_experts))
        busy = min(self.held_experts, pairs)
        return busy * -(-self._even_rows // tile.rows) * -(-self.columns // tile.columns)


class TileSet:
    """The tiles that a worker may use.

    It starts with every tile that fits the chip. A GPU on which they disagree narrows it.
    """

    def __init__(self, chip: Chip, element_bytes: int) -> None:
        self._chip = chip
        self._element_bytes = element_bytes
        self._listed = {kernel: self._fitting(kernel) for kernel in tiles.TILES}
        self._excluded: set[tuple[str, LinearTile]] = set()
        self._chosen: dict[Matmul, LinearTile] = {}
        self.is_single = False
        self.prefills_as_decode = False

    def _fitting(self, kernel: str) -> dict[LinearTile, float]:
        if self._element_bytes == 4:
            return {tiles.FLOAT32_TILE: 0.0}
        table = tiles.TILES[kernel].items()
        return {tile: fill for listed, fill in table if (tile := tiles.fitted(kernel, listed, self._chip))}

    def allowed(self, kernel: str) -> list[LinearTile]:
        """Largest first."""
        left = [tile for tile in self._listed[kernel] if (kernel, tile) not in self._excluded]
        return [next(tile for tile in left if tile.rows <= 32)] if self.is_single else left

    def everything(self) -> list[tuple[str, LinearTile]]:
        return [(kernel, tile) for kernel, listed in self._listed.items() for tile in listed]

    def exclude(self, kernel: str, tile: LinearTile) -> None:
        self._excluded.add((kernel, tile))
        self._chosen.clear()

    def keep_one_each(self) -> None:
        """With one tile a kernel, no two sizes of batch run different code."""
        self.is_single = True
        self.prefills_as_decode = True
        self._chosen.clear()

    def identity(self) -> dict[str, str]:
        """Nothing, unless it has been narrowed."""
        changes = sorted(f"no {kernel} {tile}" for kernel, tile in self._excluded)
        changes += ["one tile a kernel"] if self.is_single else []
        changes += ["prefill with decode's tile"] if self.prefills_as_decode else []
        return {"tiles": ", ".join(changes)} if changes else {}

    def choose(self, matmul: Matmul) -> LinearTile:
        if matmul not in self._chosen:
            self._chosen[matmul] = self._untimed(matmul)
        return self._chosen[matmul]

    def prefer(self, matmul: Matmul, tile: LinearTile) -> None:
        self._chosen[matmul] = tile

    def candidates(self, matmul: Matmul) -> list[LinearTile]:
        """The tiles that are worth timing, led by the one that is taken without."""
        heights = range(min(matmul.tallest // 4, 128), matmul.tallest + 1)
        widest = max(32, power_of_two(matmul.columns))
        near = [tile for tile in self.usable(matmul) if tile.rows in heights and tile.columns <= widest]
        return list(dict.fromkeys([self._untimed(matmul), *near]))

    def usable(self, matmul: Matmul) -> list[LinearTile]:
        return [tile for tile in self.allowed(matmul.kernel) if matmul.is_aligned or not tile.persistent]

    def _untimed(self, matmul: Matmul) -> LinearTile:
        *others, smallest = self.usable(matmul)
        for tile in others:
            wanted = self._listed[matmul.kernel][tile] * self._chip.multiprocessors
            if tile.persistent and matmul.float32_out:  # Storing it leaves room for few stages.
                continue
            if tile.rows <= matmul.tallest and matmul.count_programs(tile) >= wanted:
                return tile
        return smallest

    def for_prefill(self, group: int, dims: int) -> AttentionTile:
        if self.prefills_as_decode:
            return tiles.decode_tile(self._chip, group, dims, self._element_bytes)
        return tiles.prefill_tile(self._chip, dims, self._element_bytes)
