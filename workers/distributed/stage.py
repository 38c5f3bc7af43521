"""Which layers one rank of one pipeline stage runs, and how much of their caches it holds."""

from seriatim.workers.config.cache import AttentionCache, CacheLayout, RecurrentCache
from seriatim.workers.config.cache_size import Footprint
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.distributed.sharding import shard_heads, split_evenly


class StageShare:
    """Rank `rank` of the `size` that share the stage."""

    def __init__(self, config: WorkerConfig, stage: int, rank: int, size: int) -> None:
        spec = config.spec
        self._config = config
        self._rank = rank
        self._size = size
        self.layers = split_evenly(spec.num_layers, config.num_stages)[stage]
        self.layout = CacheLayout(spec.caches[: spec.num_layers], self.layers)

    def kv_heads(self, cache: AttentionCache) -> int:
        spec = self._config.spec
        return len(
            shard_heads(spec.num_heads, cache.num_kv_heads or spec.num_kv_heads, self._size)[1][self._rank]
        )

    def key_heads(self, cache: RecurrentCache) -> int:
        return len(split_evenly(cache.key_heads, self._size)[self._rank])

    @property
    def footprint(self) -> Footprint:
        values = sum(each.values_per_token(self.kv_heads(each)) for each in self.layout.tensors)
        state_bytes = sum(each.state_bytes(self.key_heads(each)) for each in self.layout.states)
        return Footprint(values * self._config.block_size * self._config.cache_element_bytes, state_bytes)
