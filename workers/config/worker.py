"""A worker's settings, with every default already resolved."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.source import ModelSource

_LEAST_STATES = 4  # For running sequences, for drafts and for snapshots.
# Up to about this many rows, a pass waits for its weights and not for its arithmetic.
_CHEAP_ROWS = {"cpu": 8, "cuda": 64}


@dataclass(frozen=True)
class DraftCheckpoint:
    """A draft model or an EAGLE-3 head. A head's own options are in its spec's `options`."""

    source: ModelSource
    spec: ModelSpec


@dataclass(frozen=True)
class Speculation:
    """The settings of speculative decoding."""

    method: str
    num_tokens: int  # The longest draft.
    lookup_min: int
    lookup_max: int
    checkpoint: DraftCheckpoint | None = None


@dataclass(frozen=True)
class LoraLimits:
    """How many adapters a step can have, and how large."""

    num_slots: int
    max_rank: int


class StateSlots(NamedTuple):
    """What the slots of recurrent state are for. A running sequence has the one of its index."""

    running: range = range(0)
    drafts: range = range(0)
    snapshots: range = range(0)  # The prefix cache's.

    @property
    def total(self) -> int:
        return self.snapshots.stop


@dataclass(frozen=True)
class WorkerConfig:
    """The model and the limits that every rank of an engine shares."""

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
    device: Literal["cpu", "cuda"] = "cpu"
    cuda_graphs: bool = False
    gpu_memory_utilization: float = 0.9
    gpus_per_worker: float = 1.0
    expert_parallel: bool = False
    processed_logprobs: bool = False
    image_encoder_threads: int = 1
    speculation: Speculation | None = None
    peer_gathers: bool = True
    matrix_instructions: bool = False  # Whether a CPU may use its bfloat16 instructions.
    fp8_cache: bool = False
    lora: LoraLimits | None = None
    returns_routed_experts: bool = False
    num_stages: int = 1  # Of the pipeline.
    # The workers settle these: a large GPU raises the token budget, and a small cache lowers the length.
    auto_batched_tokens: bool = False
    auto_model_len: bool = False

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def cache_dtype(self) -> str:
        return "float8_e4m3fn" if self.fp8_cache else self.dtype

    @property
    def cache_element_bytes(self) -> int:
        return 1 if self.fp8_cache else self.element_bytes

    def state_slots(self, num_blocks: int) -> StateSlots:
        """Recurrent states take at most about as much memory as the blocks, and a quarter are snapshots."""
        if not (values_per_state := self.spec.values_per_state):
            return StateSlots()
        fitting = num_blocks * self.block_size * self.spec.values_per_token // (2 * values_per_state)
        running = min(self.max_num_seqs, max(_LEAST_STATES, 3 * fitting // 4))
        snapshots = max(_LEAST_STATES, min(self.max_num_seqs, fitting - running))
        drafted = running + min(self.max_draft_rows, max(_LEAST_STATES, fitting // 4))
        return StateSlots(range(running), range(running, drafted), range(drafted, drafted + snapshots))

    @property
    def max_decode_rows(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def max_draft_rows(self) -> int:
        """Drafts fill a pass up to this many tokens, so they give way to work that is certain."""
        if self.speculation is None:
            return 0
        wanted = max(_CHEAP_ROWS[self.device], 1 + self.speculation.num_tokens)
        return min(wanted, self.max_num_batched_tokens)

    @property
    def max_logit_rows(self) -> int:
        return max(self.max_num_seqs, self.max_draft_rows)

    @property
    def max_blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)

    @property
    def min_cache_blocks(self) -> int:
        """What the longest sequence must hold at once. A windowed table needs its window and one pass."""
        whole = self.max_blocks_per_sequence
        spans = []
        for window in self.spec.table_windows:
            positions = window + self.max_num_batched_tokens if window else self.max_model_len
            spans.append(min(whole, -(-positions // self.block_size) + 1))
        return sum(spans)

    def fitted_to(self, num_blocks: int) -> "WorkerConfig":
        """With `auto_model_len`, the config for the longest sequence that such a cache holds, if any."""
        if not self.auto_model_len:
            return self
        lengths = range(1, self.max_model_len + 1)
        longest = bisect_right(
            lengths, num_blocks, key=lambda n: replace(self, max_model_len=n).min_cache_blocks
        )
        return replace(self, max_model_len=longest) if longest else self

    def tokens_in(self, num_blocks: int) -> int:
        """What a cache holds for full layers, once the longest sequence's windowed table has its share."""
        return max(0, num_blocks - self.min_cache_blocks + self.max_blocks_per_sequence) * self.block_size
