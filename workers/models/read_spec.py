"""Reads a config.json as a model's spec. Whatever we would not compute faithfully is refused here."""

from seriatim.workers.config.cache import AttentionCache
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.rope_scaling import LongRopeScaling, YarnScaling, read_rope, rope_options
from seriatim.workers.config.values import Config, flag, listed, number, section, size
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.registry import method_of, read_quantization
from seriatim.workers.models.family import Family
from seriatim.workers.models.read_vision import flatten
from seriatim.workers.models.registry import ARCHITECTURES, family_of

# Options that change the arithmetic, with the values that leave it as we compute it.
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "sliding_window": (),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "use_bidirectional_attention": (False, "vision"),  # Which only image tokens would see.
    "attn_output_gate": (True,),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
    "hidden_activation": ("gelu_pytorch_tanh",),
}
_OPTIONAL_KEYS = {"tie_word_embeddings", "attention_bias", "mlp_bias", "rope_scaling", "layer_types"}
_OPTIONAL_KEYS |= {
    "mlp_only_layers",
    "architectures",
    "quantization_config",
    "dtype",
    "torch_dtype",
    "eos_token_id",
}


def optional_keys() -> set[str]:
    """Those that are read though a config.json may leave them out."""
    defaults = (key for name in ARCHITECTURES for key in family_of(name).defaults)
    return {*_PLAIN_VALUES, *_OPTIONAL_KEYS, *defaults}


def read_spec(config: Config) -> ModelSpec:
    config = flatten(config)
    architecture = _architecture(config)
    family = family_of(architecture)
    needs_window = "sliding_window" in family.defaults and "sliding_window" not in family.nullable
    if needs_window and config.get("sliding_window", 0) is None:
        raise StartupError("the model's config needs a sliding_window; layer_types says which layers use it")
    given = {key: value for key, value in config.items() if value is not None}
    defaults = {
        key: value
        for key, value in family.defaults.items()
        if key not in family.nullable or key not in config
    }
    config = family.respell(defaults | given)
    for key, values in _PLAIN_VALUES.items():
        if key in config and key not in family.own_options and config[key] not in values:
            raise StartupError(f"the model's config option {key}={config[key]!r} is not supported")
    spec = family.describe(_plain_decoder(architecture, config, family), config)
    _check_layer_types(spec, config)
    _check_shape(spec)
    if method := method_of(spec):
        method.check(spec)
    return spec


def _architecture(config: Config) -> str:
    by_type = [name for name in ARCHITECTURES if family_of(name).model_type == config.get("model_type")]
    named = config.get("architectures") or by_type or [config.get("model_type")]
    for name in named if isinstance(named, list) else [named]:
        if isinstance(name, str) and name in ARCHITECTURES:
            return name
    raise StartupError(f"the architecture {named} is not supported; these are: {', '.join(ARCHITECTURES)}")


def _plain_decoder(architecture: str, config: Config, family: Family) -> ModelSpec:
    hidden_size = size(config, "hidden_size")
    num_heads = size(config, "num_attention_heads")
    defaults = {"head_dim": hidden_size // num_heads, "num_key_value_heads": num_heads, "rms_norm_eps": 1e-6}
    config = {**defaults, **config}
    max_positions = size(config, "max_position_embeddings")
    theta, scaling = read_rope(config, family.own_options)
    if isinstance(scaling, YarnScaling):  # Qwen's own advice adds YaRN and leaves the limit as it was.
        max_positions = max(max_positions, int(scaling.factor * scaling.original_max_position_embeddings))
    return ModelSpec(
        architecture=architecture,
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size(config, "intermediate_size"),
        num_layers=size(config, "num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=size(config, "num_key_value_heads"),
        head_dim=size(config, "head_dim"),
        max_positions=max_positions,
        rms_norm_eps=number(config, "rms_norm_eps"),
        rope_theta=theta,
        rope_scaling=scaling,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        quantization=read_quantization(section(config, "quantization_config")),
        caches=(AttentionCache(size(config, "head_dim")),) * size(config, "num_hidden_layers"),
        attention_bias=flag(config, "attention_bias"),
        mlp_bias=flag(config, "mlp_bias"),
        rotary_dim=_rotary_dim(config) if "partial_rotary_factor" in family.own_options else None,
    )


def _rotary_dim(config: Config) -> int | None:
    share = number({"partial_rotary_factor": 1, **config, **rope_options(config)}, "partial_rotary_factor")
    if share > 1 or int(size(config, "head_dim") * share) < 2:
        raise StartupError(f"the model's config option partial_rotary_factor={share!r} is not supported")
    return int(size(config, "head_dim") * share) if share < 1 else None


def _check_layer_types(spec: ModelSpec, config: Config) -> None:
    known = {"full_attention", "sliding_attention"} if spec.widest_window else {"full_attention"}
    known |= {"linear_attention"} if spec.cache_layout.states else set()
    if other := set(map(str, listed(config, "layer_types"))) - known:
        raise StartupError(f"the model's config option layer_types holds {sorted(other)}: not supported")


def _check_shape(spec: ModelSpec) -> None:
    if spec.num_heads % spec.num_kv_heads:
        raise StartupError(
            f"num_attention_heads ({spec.num_heads}) is not a multiple of "
            f"num_key_value_heads ({spec.num_kv_heads})"
        )
    rotated = spec.rotary_dim or spec.head_dim
    if spec.head_dim % 2 or rotated % 2:
        raise StartupError(
            f"head_dim must be even for rotary embeddings, not {rotated if rotated % 2 else spec.head_dim}"
        )
    scaling = spec.rope_scaling
    if (
        isinstance(scaling, LongRopeScaling)
        and not len(scaling.short_factor) == len(scaling.long_factor) == rotated // 2
    ):
        raise StartupError(f"the model's short_factor and long_factor must each list {rotated // 2} numbers")
    if isinstance(spec.rope_scaling, YarnScaling) and spec.rope_theta <= 1:
        raise StartupError(f"rope_theta must be more than 1 for YaRN, not {spec.rope_theta}")
    if (experts := spec.experts) and experts.per_token > experts.count:
        raise StartupError(f"num_experts_per_tok is {experts.per_token}, of only {experts.count} experts")
