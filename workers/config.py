"""A worker's settings, with every default already resolved."""

from dataclasses import dataclass

from seriatim.workers.models.spec import ModelSpec
from seriatim.workers.weights.source import ModelSource


@dataclass(frozen=True)
class WorkerConfig:
    source: ModelSource
    spec: ModelSpec
    dtype: str
    max_model_len: int
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512
    block_size: int = 16
    max_logprobs: int = 20
    num_blocks: int | None = None
    kv_cache_bytes: int | None = None

    @property
    def max_blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)
