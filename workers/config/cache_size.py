"""How many KV blocks a rank can hold."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.errors import StartupError

DEFAULT_CPU_CACHE_BYTES = 4 << 30
# A toy model would fill a GPU with more blocks than the scheduler should have to list.
_MOST_BLOCKS = 1 << 20


@dataclass(frozen=True)
class Room:
    """The memory that a cache may take, how it came to that, and the flags that would raise it."""

    free_bytes: int
    figures: str = ""
    flags: str = "--kv-cache-memory-bytes"


class Footprint(NamedTuple):
    """What one rank stores for a KV block, and for a slot of recurrent state."""

    block_bytes: int
    state_bytes: int = 0

    def total(self, config: WorkerConfig, num_blocks: int) -> int:
        return num_blocks * self.block_bytes + config.state_slots(num_blocks).total * self.state_bytes

    def most_blocks(self, config: WorkerConfig, num_bytes: int) -> int:
        counts = range(1, num_bytes // max(1, self.block_bytes) + 1)
        return bisect_right(counts, num_bytes, key=partial(self.total, config))


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def count_blocks(config: WorkerConfig, footprint: Footprint, room: Room) -> int:
    """The number of usable blocks. One sequence of the longest length must fit, or it could never finish."""
    needed = config.min_cache_blocks
    fitting = footprint.most_blocks(config, room.free_bytes)
    figures = f"{room.figures}. " if room.figures else ""
    if config.num_blocks is not None:
        blocks = config.num_blocks
        flag = "--num-gpu-blocks-override"
    elif config.kv_cache_bytes is not None:
        blocks = footprint.most_blocks(config, config.kv_cache_bytes)
        flag = "--kv-cache-memory-bytes"
    elif config.device == "cuda":
        blocks = min(max(0, fitting - 1), max(needed, _MOST_BLOCKS))
        flag = room.flags
    else:
        usual = footprint.most_blocks(config, DEFAULT_CPU_CACHE_BYTES)
        wanted = max(needed, min(usual, config.max_num_seqs * needed))
        blocks = min(wanted, footprint.most_blocks(config, room.free_bytes // 2))
        flag = room.flags
    if blocks < config.fitted_to(blocks).min_cache_blocks:
        also = ", lower --max-num-batched-tokens" if config.spec.widest_window else ""
        hint = "" if config.auto_model_len else ". --max-model-len auto takes the most that fits"
        raise StartupError(
            f"the KV cache holds {config.tokens_in(blocks)} tokens ({blocks} blocks), but one sequence of "
            f"--max-model-len {config.max_model_len} needs {needed} blocks "
            f"({footprint.total(config, needed)} bytes). "
            f"{figures}Lower --max-model-len{also} or raise {flag}{hint}"
        )
    if blocks > fitting:
        raise StartupError(
            f"a KV cache of {footprint.total(config, blocks)} bytes does not fit in the "
            f"{room.free_bytes} bytes free for this worker. {figures}Lower {flag}"
        )
    return blocks
