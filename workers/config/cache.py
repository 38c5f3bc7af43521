"""What each layer keeps between tokens, and how layers share the cache's tensors and block tables."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

    from seriatim.kernels.interface import Kernels, KVCache


@dataclass(frozen=True)
class CacheSpec(ABC):
    """One layer's cache.

    With a `window`, the layer reads only so many positions, and older blocks are freed.
    """

    window: int | None = field(default=None, kw_only=True)

    @abstractmethod
    def values_per_token(self, num_kv_heads: int) -> int:
        """How many numbers a rank with those heads stores for a token."""

    @abstractmethod
    def allocate(
        self, kernels: "Kernels", num_blocks: int, block_size: int, num_kv_heads: int, dtype: "torch.dtype"
    ) -> "KVCache": ...


@dataclass(frozen=True)
class AttentionCache(CacheSpec):
    """A key and a value for each KV head, in blocks."""

    head_dim: int

    def values_per_token(self, num_kv_heads: int) -> int:
        return 2 * num_kv_heads * self.head_dim

    def allocate(
        self, kernels: "Kernels", num_blocks: int, block_size: int, num_kv_heads: int, dtype: "torch.dtype"
    ) -> "KVCache":
        return kernels.new_cache(num_blocks, block_size, num_kv_heads, self.head_dim, dtype)


class CachePlace(NamedTuple):
    """Where a layer's cache is: which of a sequence's block tables, and which of the layout's tensors."""

    table: int
    tensor: int


class CacheLayout:
    """Assigns each layer a block table and a cache tensor.

    A sequence has a block table for each size of window, and all its tables draw on one pool.

    So a block is in only one table at a time, and layers of different tables can share a tensor.
    """

    def __init__(self, layers: Sequence[CacheSpec]) -> None:
        self.table_windows = sorted({layer.window for layer in layers}, key=lambda window: window or 0)
        self.places: list[CachePlace] = []
        tensors: dict[tuple[CacheSpec, int], int] = {}
        num_seen: Counter[CacheSpec] = Counter()
        for layer in layers:
            tensor = tensors.setdefault((replace(layer, window=None), num_seen[layer]), len(tensors))
            self.places.append(CachePlace(self.table_windows.index(layer.window), tensor))
            num_seen[layer] += 1
        self.tensors = [spec for spec, _ in tensors]
