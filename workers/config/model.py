"""A model's shape and arithmetic, whatever its family."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol

from seriatim.workers.config.cache import CacheLayout, CacheSpec
from seriatim.workers.config.fingerprint import values_of
from seriatim.workers.config.rope_scaling import LongRopeScaling, RopeScaling


class Quantization(Protocol):
    """A checkpoint's quantisation method with its options. `loader/quantization/` has the classes."""

    method: ClassVar[str]


@dataclass(frozen=True)
class ExpertSpec:
    """The sizes and routing of a model's experts."""

    layout: str  # How a checkpoint names and arranges them: a key of `loader.expert_layouts.LAYOUTS`.
    count: int
    per_token: int
    intermediate_size: int
    normalize: bool = True  # A token's weights add up to one.
    swiglu: tuple[float, ...] = ()  # The gate's gain, limit and shift, unless it is the plain one.
    dense_layers: tuple[int, ...] = ()  # These have one MLP instead.
    shared_size: int = 0  # Of an MLP that every token takes too.
    gain: float = 1.0  # On the weights.
    # With these, scores are sigmoids: how many groups the experts are in, and from how many a token picks.
    groups: tuple[int, int] | None = None


@dataclass(frozen=True)
class VisionSpec:
    """A model's vision tower, and how its embeddings enter the decoder."""

    kind: Literal["idefics", "qwen", "qwen3", "qwen3.5"]
    image_token: int
    width: int  # Of an embedding. Past the hidden size, its parts are added after the first layers.
    tower_config: str  # As JSON, for transformers.
    decoder_prefixes: tuple[str, ...]  # Where a checkpoint may keep the decoder's weights.
    tower_prefixes: tuple[str, ...]
    shuffle: int = 1  # Squares of so many patches a side make one embedding.
    rope_sections: tuple[int, ...] = ()  # How many of a head's pairs turn with time, row and column.
    interleaves_rope: bool = False  # The three take pairs in turn, and not one section after another.


@dataclass(frozen=True)
class ModelSpec:
    """Everything in a config.json that decides the arithmetic."""

    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling
    tied_embeddings: bool
    quantization: Quantization | None
    caches: tuple[CacheSpec, ...]  # One for each layer.
    attention_bias: bool = False
    mlp_bias: bool = False
    experts: ExpertSpec | None = None
    attention_scale: float | None = None  # By default, head_dim ** -0.5.
    embedding_gain: float = 1.0
    residual_gain: float = 1.0  # On what each block adds.
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    rotary_dim: int | None = None  # How much of a head is rotated, if not all.
    vision: VisionSpec | None = None
    # Whatever else a family's layers need of config.json, as JSON's own types. The fingerprint covers it.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def named_values(self) -> dict[str, Any]:
        """For the fingerprint. It has the weights too, which tell whether there are biases."""
        implied = ("attention_bias", "mlp_bias", "caches")
        method = self.quantization and self.quantization.method
        return {**values_of(self, *implied), "windows": self.windows, "quantization_method": method}

    @property
    def rope_sections(self) -> tuple[int, ...]:
        return self.vision.rope_sections if self.vision else ()

    @property
    def windows(self) -> list[int | None]:
        """How many positions each layer sees, or None for all."""
        return [cache.window for cache in self.caches[: self.num_layers]]

    @property
    def widest_window(self) -> int | None:
        return max(filter(None, self.windows), default=None)

    @cached_property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout(self.caches[: self.num_layers])

    @property
    def table_windows(self) -> list[int | None]:
        """A sequence has one block table for the layers of each of these."""
        return self.cache_layout.table_windows

    @cached_property
    def values_per_token(self) -> int:
        """In the KV cache, if one rank had it all."""
        tensors = self.cache_layout.tensors
        return sum(each.values_per_token(each.num_kv_heads or self.num_kv_heads) for each in tensors)

    @cached_property
    def values_per_state(self) -> int:
        """The same for one position's recurrent state."""
        return sum(each.state_bytes(each.key_heads) // 4 for each in self.cache_layout.states)

    def for_length(self, max_model_len: int) -> "ModelSpec":
        """As in vLLM, a server that takes longer sequences than the original uses LongRoPE's long factors."""
        if not isinstance(scaling := self.rope_scaling, LongRopeScaling):
            return self
        is_long = max_model_len > scaling.original_max_position_embeddings
        return replace(self, rope_scaling=replace(scaling, is_long=is_long))

    def experts_of(self, layer: int) -> ExpertSpec | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None
