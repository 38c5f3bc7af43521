"""What each layer keeps between tokens, and how layers share the cache's tensors and block tables."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# With so many times as many layers as the rarest kind, a kind of layer is spread over several block tables.
_SPREAD_RATIO = 3


@dataclass(frozen=True)
class CacheSpec:
    """One layer's cache.

    With a `window`, the layer reads only so many positions, and older blocks are freed.
    """

    window: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class AttentionCache(CacheSpec):
    """A key and a value for each KV head, in blocks."""

    head_dim: int
    num_kv_heads: int | None = None  # If they are not as many as the model's.
    latent_dim: int = 0  # If set, there is one head, and its value is the end of its key.

    def values_per_token(self, num_kv_heads: int) -> int:
        """How many numbers a rank with those heads stores for a token."""
        return self.head_dim if self.latent_dim else 2 * num_kv_heads * self.head_dim


@dataclass(frozen=True)
class SharedCache(CacheSpec):
    """The layer stores nothing, and reads an earlier one's keys and values."""

    layer: int


@dataclass(frozen=True)
class RecurrentCache(CacheSpec):
    """A Gated DeltaNet's state, whose size does not follow the length. It has slots, and no blocks."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def shapes(self, key_heads: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one slot's inputs and matrices, on a rank with so many key heads."""
        heads = key_heads * self.value_heads // self.key_heads
        channels = 2 * key_heads * self.key_size + heads * self.value_size
        return (self.taps - 1, channels), (heads, self.key_size, self.value_size)

    def state_bytes(self, key_heads: int) -> int:
        (taps, channels), (heads, keys, values) = self.shapes(key_heads)
        return 4 * (taps * channels + heads * keys * values)


class CachePlace(NamedTuple):
    """Where a layer's cache is: which of a sequence's block tables, and which of the layout's tensors."""

    table: int
    tensor: int  # For a recurrent layer, which of the layout's states.


class CacheLayout:
    """Assigns each layer a block table, and each of the layers `own` a cache tensor.

    A sequence has a block table for each size of window, and all its tables draw on one pool.
    So a block is in only one table at a time, and layers of different tables can share a tensor.
    A block takes room in every tensor, so little is wasted if the tables have about as many layers.
    """

    def __init__(self, layers: Sequence[CacheSpec], own: range | None = None) -> None:
        counts = Counter(layer.window for layer in layers if isinstance(layer, AttentionCache))
        fewest = min(counts.values())
        self.table_windows: list[int | None] = []
        for window in sorted(counts, key=lambda window: window or 0):
            is_spread = window and counts[window] >= _SPREAD_RATIO * fewest
            self.table_windows += [window] * (-(-counts[window] // fewest) if is_spread else 1)
        self.places: dict[int, CachePlace] = {}
        self.states: list[RecurrentCache] = []
        tensors: dict[tuple[AttentionCache, int], int] = {}
        num_of_window: Counter[int | None] = Counter()
        num_in_table: Counter[tuple[int, AttentionCache]] = Counter()
        for index in range(len(layers)) if own is None else own:
            layer = layers[index]
            if isinstance(layer, RecurrentCache):
                self.places[index] = CachePlace(0, len(self.states))
                self.states.append(layer)
            elif isinstance(layer, SharedCache):
                self.places[index] = self.places[layer.layer]
            elif isinstance(layer, AttentionCache):
                turn = num_of_window[layer.window] % self.table_windows.count(layer.window)
                table = self.table_windows.index(layer.window) + turn
                kind = replace(layer, window=None)
                tensor = tensors.setdefault((kind, num_in_table[table, kind]), len(tensors))
                self.places[index] = CachePlace(table, tensor)
                num_of_window[layer.window] += 1
                num_in_table[table, kind] += 1
        self.tensors = [spec for spec, _ in tensors]
