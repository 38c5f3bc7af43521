"""A model's shape and arithmetic, whatever its family."""

from dataclasses import dataclass
from typing import Any, Literal

from seriatim.workers.config.fingerprint import values_of
from seriatim.workers.config.rope_scaling import RopeScaling
from seriatim.workers.loader.quantization.methods import Quantization

ExpertLayout = Literal["gpt-oss", "granite", "qwen"]


@dataclass(frozen=True)
class ExpertSpec:
    layout: ExpertLayout  # How a checkpoint names and arranges them.
    count: int
    per_token: int
    intermediate_size: int
    normalize: bool = True  # A token's weights add up to one.
    swiglu: tuple[float, ...] = ()  # The gate's gain, limit and shift, unless it is the plain one.
    dense_layers: tuple[int, ...] = ()  # These have one MLP instead.


@dataclass(frozen=True)
class VisionSpec:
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
    quantization: Quantization
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    sinks: bool = False
    window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    experts: ExpertSpec | None = None
    attention_scale: float | None = None  # By default, head_dim ** -0.5.
    embedding_gain: float = 1.0
    residual_gain: float = 1.0  # On what each block adds.
    logit_divisor: float = 1.0
    vision: VisionSpec | None = None

    def named_values(self) -> dict[str, Any]:
        """For the fingerprint. It has the weights too, which tell whether there are biases."""
        implied = ("qkv_bias", "output_bias", "mlp_bias", "head_norm", "sinks", "window", "windowed_layers")
        method = self.quantization and self.quantization.method
        return {**values_of(self, *implied), "windows": self.windows, "quantization_method": method}

    @property
    def rope_sections(self) -> tuple[int, ...]:
        return self.vision.rope_sections if self.vision else ()

    @property
    def windows(self) -> list[int | None]:
        """How many positions each layer sees, or None for all."""
        return [self.window if layer in self.windowed_layers else None for layer in range(self.num_layers)]

    @property
    def table_windows(self) -> list[int | None]:
        """A sequence has one block table for the layers of each of these."""
        return sorted(set(self.windows), key=bool)

    @property
    def num_caches(self) -> int:
        """A cache is shared by one layer of each table, so that any block can serve in any table."""
        return max(map(self.windows.count, self.table_windows))

    def experts_of(self, layer: int) -> ExpertSpec | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None
