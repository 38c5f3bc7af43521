"""A model's shape, read from its config.json. Whatever we would not compute faithfully is refused here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from seriatim.workers.errors import StartupError
from seriatim.workers.models.families import FAMILIES, Family

# Options that change the arithmetic, with the values that leave it as we compute it.
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
}
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# Keys that are read here though a config.json may leave them out.
OPTIONAL_KEYS = frozenset(
    {*_PLAIN_VALUES, "head_dim", "num_key_value_heads", "rms_norm_eps", "tie_word_embeddings"}
    | {"attention_bias", "mlp_bias", "rope_theta", "rope_scaling", "rope_parameters", "sliding_window"}
    | {"architectures", "max_position_embeddings", "dtype", "torch_dtype", "eos_token_id"}
)


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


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
    rope_scaling: Llama3Scaling | None
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norm: bool


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    architecture, family = _family(config)
    config = {**family.defaults, **{key: value for key, value in config.items() if value is not None}}
    _refuse_unsupported(config, family)
    hidden_size, num_heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    config = {"head_dim": hidden_size // num_heads, "num_key_value_heads": num_heads, **config}
    theta, scaling = _rope(config)
    spec = ModelSpec(
        architecture=architecture,
        vocab_size=_size(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_size(config, "intermediate_size"),
        num_layers=_size(config, "num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=_size(config, "num_key_value_heads"),
        head_dim=_size(config, "head_dim"),
        max_positions=_size(config, "max_position_embeddings"),
        rms_norm_eps=_number({"rms_norm_eps": 1e-6, **config}, "rms_norm_eps"),
        rope_theta=theta,
        rope_scaling=scaling,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        qkv_bias=family.qkv_bias(config),
        output_bias=family.output_bias(config),
        mlp_bias=family.mlp_bias(config),
        head_norm=family.head_norm,
    )
    if spec.num_heads % spec.num_kv_heads:
        raise StartupError(
            f"num_attention_heads ({spec.num_heads}) is not a multiple of "
            f"num_key_value_heads ({spec.num_kv_heads})"
        )
    if spec.head_dim % 2:
        raise StartupError(f"head_dim must be even for rotary embeddings, not {spec.head_dim}")
    return spec


def _family(config: Mapping[str, Any]) -> tuple[str, Family]:
    by_type = [name for name, family in FAMILIES.items() if family.model_type == config.get("model_type")]
    named = config.get("architectures") or by_type or [config.get("model_type")]
    for name in named if isinstance(named, list) else [named]:
        if isinstance(name, str) and name in FAMILIES:
            return name, FAMILIES[name]
    raise StartupError(f"the architecture {named} is not supported; these are: {', '.join(FAMILIES)}")


def _refuse_unsupported(config: Mapping[str, Any], family: Family) -> None:
    plain = _PLAIN_VALUES if family.idle_sliding_window else {**_PLAIN_VALUES, "sliding_window": ()}
    for key, values in plain.items():
        if key in config and config[key] not in values:
            raise StartupError(f"the model's config option {key}={config[key]!r} is not supported")
    if other := {str(kind) for kind in config.get("layer_types", ())} - {"full_attention"}:
        raise StartupError(f"the model's config option layer_types holds {sorted(other)}: not supported")


def _rope(config: Mapping[str, Any]) -> tuple[float, Llama3Scaling | None]:
    """transformers 4 wrote rope_theta and rope_scaling, and transformers 5 writes rope_parameters."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope, newer = config.get(key, {}), config.get("rope_parameters", {})
    if not isinstance(rope, Mapping) or not isinstance(newer, Mapping):
        raise StartupError(f"the model's config option {key} must be an object")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise StartupError(f"the model's {key} has rope_type {kind!r}; only default and llama3 are supported")
    known = {"rope_type", "type", "rope_theta", *(_LLAMA3_KEYS if kind == "llama3" else ())}
    for name, value in rope.items():
        if name not in known and value is not None and (name, value) != ("partial_rotary_factor", 1):
            raise StartupError(f"the model's config option {key}.{name}={value!r} is not supported")
    theta = _number({"rope_theta": 10000, **config, **newer, **rope}, "rope_theta")
    return theta, Llama3Scaling(*(_number(rope, name) for name in _LLAMA3_KEYS)) if kind == "llama3" else None


def _number(config: Mapping[str, Any], key: str) -> float:
    value = config.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise StartupError(f"the model's config needs a positive number for {key}, not {value!r}")
    return float(value)


def _size(config: Mapping[str, Any], key: str) -> int:
    if not (value := _number(config, key)).is_integer():
        raise StartupError(f"the model's config needs a whole number for {key}, not {value}")
    return int(value)
