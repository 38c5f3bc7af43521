"""Low-rank adapters of one linear layer, in the layout that every back end reads.

A layer's outputs may be several parts side by side, such as q, k and v, each with matrices of its own. A unit
is one adapter, or one adapter's expert. Kernels stop at a part's own rank, so the room that is left for
larger ones changes no bit and costs no time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor

RANK_TILE = 16
COLUMN_TILE = 64


class LowRank(NamedTuple):
    """What adds b @ (scales * (a @ x)) to one part."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scales: Tensor  # [rank], float32


class Groups(NamedTuple):
    """Which rows of an output each unit has. Rows with no adapter are in no group."""

    starts: Tensor  # [units + 1], each one's first place in `pairs`
    pairs: Tensor  # [rows]


@dataclass(frozen=True)
class Lora:
    """A stack of units."""

    a: Tensor  # [units, parts * max rank / 16, in, 16]
    b: Tensor  # [units, tiles, max rank, 64]
    scales: Tensor  # [units, parts * max rank], float32
    ranks: Tensor  # [units, parts], int32
    tiles: Tensor  # [tiles, 3], int32: each one's part, first column and end
    widths: tuple[int, ...]

    @classmethod
    def empty(
        cls,
        num_units: int,
        widths: Sequence[int],
        depth: int,
        max_rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        """Every unit has rank 0."""
        room = max_rank + -max_rank % RANK_TILE
        tiles = [
            (part, first, min(first + COLUMN_TILE, end))
            for part, (width, end) in enumerate(zip(widths, accumulate(widths), strict=True))
            for first in range(end - width, end, COLUMN_TILE)
        ]
        panels = len(widths) * room // RANK_TILE
        return cls(
            torch.empty(num_units, panels, depth, RANK_TILE, dtype=dtype, device=device),
            torch.empty(num_units, len(tiles), room, COLUMN_TILE, dtype=dtype, device=device),
            torch.empty(num_units, len(widths) * room, dtype=torch.float32, device=device),
            torch.zeros(num_units, len(widths), dtype=torch.int32, device=device),
            torch.tensor(tiles, dtype=torch.int32).to(device),
            tuple(widths),
        )

    @property
    def max_rank(self) -> int:
        return self.b.shape[2]

    def packed(self, units: Sequence[Sequence[LowRank | None]]) -> "Lora":
        """Those units on the host, ready for `place`. Each has a `LowRank` or None for each part."""
        room = self.max_rank
        host = torch.device("cpu")
        own = Lora.empty(len(units), self.widths, self.a.shape[2], room, self.a.dtype, host)
        for unit, parts in enumerate(units):
            first_tile = 0
            for part, (width, matrices) in enumerate(zip(self.widths, parts, strict=True)):
                tiles = slice(first_tile, first_tile := first_tile + -(-width // COLUMN_TILE))
                if matrices is None:
                    continue
                own.ranks[unit, part] = rank = len(matrices.a)
                spare = -rank % RANK_TILE
                a = torch.nn.functional.pad(matrices.a, (0, 0, 0, spare)).unflatten(0, (-1, RANK_TILE))
                b = torch.nn.functional.pad(matrices.b, (0, spare, 0, -width % COLUMN_TILE))
                own.a[unit, part * room // RANK_TILE :][: len(a)] = a.transpose(1, 2)
                own.b[unit, tiles, : rank + spare] = b.unflatten(0, (-1, COLUMN_TILE)).transpose(1, 2)
                scales = torch.nn.functional.pad(matrices.scales, (0, spare))
                own.scales[unit, part * room :][: rank + spare] = scales
        return own

    def place(self, first: int, count: int, packed: "Lora | None") -> None:
        """Fill `count` units. With None, they add nothing."""
        units = slice(first, first + count)
        if packed is None:
            self.ranks[units].zero_()
            return
        for name in ("a", "b", "scales", "ranks"):
            getattr(self, name)[units].copy_(getattr(packed, name))


def check_lora(x: Tensor, lora: Lora, groups: Groups, out: Tensor) -> None:
    found = (x.shape[1], out.shape, len(out) % len(x), len(groups.starts))
    if found != (lora.a.shape[2], (len(groups.pairs), sum(lora.widths)), 0, len(lora.a) + 1):
        shapes = f"{tuple(x.shape)} to {tuple(out.shape)} in {len(groups.starts) - 1} groups"
        raise ValueError(f"{len(lora.a)} adapters of {lora.a.shape[2]} to {lora.widths} cannot take {shapes}")
