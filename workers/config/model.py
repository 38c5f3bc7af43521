"""A model's shape and arithmetic, whatever its family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol

from seriatim.workers.config.cache import CacheLayout, CacheSpec
from seriatim.workers.config.fingerprint import values_of
from seriatim.workers.config.rope_scaling import RopeScaling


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


@dataclass(frozen=True)
class VisionSpec:
    """A model's vision tower, and how its embeddings enter the decoder."""

    kind: Literal["idefics", "qwen"]
    image_token: int
    width: int  # Of an embedding.
    tower_config: str  # As JSON, for transformers.
    decoder_prefixes: tuple[str, ...]  # Where a checkpoint may keep the decoder's weights.
    tower_prefixes: tuple[str, ...]
    shuffle: int = 1  # Squares of so many patches a side make one embedding.
    rope_sections: tuple[int, ...] = ()  # How many of a head's pairs turn with time, row and column.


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

    def experts_of(self, layer: int) -> ExpertSpec | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None
