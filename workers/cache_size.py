"""How many KV blocks a rank can hold."""

from seriatim.workers.config import WorkerConfig
from seriatim.workers.errors import StartupError

DEFAULT_CACHE_BYTES = 4 << 30


def count_blocks(config: WorkerConfig, num_kv_heads: int, free_bytes: int) -> int:
    """The number of usable blocks. One sequence of the longest length must fit, or it could never finish."""
    spec, needed = config.spec, config.max_blocks_per_sequence
    element_bytes = 4 if config.dtype == "float32" else 2
    block_bytes = 2 * spec.num_layers * num_kv_heads * spec.head_dim * config.block_size * element_bytes
    if config.num_blocks is not None:
        blocks, flag = config.num_blocks, "--num-gpu-blocks-override"
    elif config.kv_cache_bytes is not None:
        blocks, flag = config.kv_cache_bytes // block_bytes, "--kv-cache-memory-bytes"
    else:
        wanted = max(needed, min(DEFAULT_CACHE_BYTES // block_bytes, config.max_num_seqs * needed))
        blocks, flag = min(wanted, free_bytes // 2 // block_bytes), "--kv-cache-memory-bytes"
    if blocks < needed:
        raise StartupError(
            f"the KV cache holds {blocks * config.block_size} tokens ({blocks} blocks), but one sequence of "
            f"--max-model-len {config.max_model_len} needs {needed} blocks ({needed * block_bytes} bytes). "
            f"Lower --max-model-len or raise {flag}"
        )
    if blocks * block_bytes > free_bytes:
        raise StartupError(
            f"a KV cache of {blocks * block_bytes} bytes does not fit in the {free_bytes} bytes "
            f"free for this worker. Lower {flag}"
        )
    return blocks
