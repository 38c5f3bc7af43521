"""Gemma 4, as text only. Its sizes add per-layer embeddings, shared caches or experts to Gemma 3's layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from seriatim.workers import layers
from seriatim.workers.config.cache import AttentionCache, CacheSpec, SharedCache
from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.config.values import Config, flag, section, size
from seriatim.workers.errors import StartupError
from seriatim.workers.models.gemma3 import GEMMA3, Gemma3Layer, as_gemma
from seriatim.workers.models.read_layers import full_layers

_DEFAULTS = {
    **GEMMA3.defaults,
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    **dict.fromkeys(("attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"), False),
    "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}


class Gemma4Layer(Gemma3Layer):
    """It ends by scaling the whole residual stream."""

    norm_offset = 0.0

    def __init__(self, loader: layers.LayerLoader, name: str, index: int) -> None:
        super().__init__(loader, name, index)
        spec = loader.spec
        width = spec.options["per_layer_size"]
        root = name.rpartition(".layers.")[0]
        self.inputs = layers.PerLayerInputs(loader, root, width) if width and index == 0 else None
        self.per_layer = layers.PerLayerBlock(loader, name, index, width) if width else None
        self.experts = layers.ExpertsBesideMlp(loader, name, index, spec.experts) if spec.experts else None
        self.scalar = loader.vector(f"{name}.layer_scalar", 1)

    def attention_class(self) -> type[layers.Attention]:
        return layers.ValueNormAttention

    def mlp_size(self, spec: ModelSpec, index: int) -> int:
        is_wide = spec.options["widens_shared_layers"] and isinstance(spec.caches[index], SharedCache)
        return spec.intermediate_size * (2 if is_wide else 1)

    def forward(self, step: layers.ForwardContext) -> None:
        if self.inputs:
            self.inputs(step)
        self.attend(step)
        output = self.mlp(step, step.residual.normed(self.before_mlp))
        step.residual.add(self.after_mlp(step, self.experts(step, output) if self.experts else output))
        if self.per_layer:
            step.residual.add(self.per_layer(step))
        step.residual.scale(self.scalar)


def _full_layer_cache(spec: ModelSpec, config: Config, are_full: list[bool]) -> AttentionCache:
    """Published configs have two keys for the full layers, and transformers writes one for each layer."""
    own: dict[str, Any] = {"head_dim": config["global_head_dim"], "num_key_value_heads": spec.num_kv_heads}
    if flag(config, "attention_k_eq_v") and "num_global_key_value_heads" in config:
        own["num_key_value_heads"] = config["num_global_key_value_heads"]
    if "per_layer_config" in config:
        usual = {"head_dim": spec.head_dim, "num_key_value_heads": spec.num_kv_heads}
        given = {str(key).lstrip("0"): value for key, value in section(config, "per_layer_config").items()}
        entries = [usual | section(given, str(index).lstrip("0")) for index in range(spec.num_layers)]
        own = entries[-1]
        if own.keys() != usual.keys() or entries != [own if is_full else usual for is_full in are_full]:
            raise StartupError(
                "the model's per_layer_config is supported only where it gives every full layer the same "
                "head_dim and num_key_value_heads"
            )
    cache = AttentionCache(size(own, "head_dim"), size(own, "num_key_value_heads"))
    if spec.num_heads % size(own, "num_key_value_heads"):
        raise StartupError("num_attention_heads is not a multiple of num_global_key_value_heads")
    return cache


def _shared(caches: list[CacheSpec], count: int) -> tuple[CacheSpec, ...]:
    """Each of the last `count` layers reads the last earlier one of its kind."""
    first = max(0, len(caches) - count)
    latest = {cache.window: index for index, cache in enumerate(caches[:first])}
    if any(cache.window not in latest for cache in caches[first:]):
        raise StartupError(f"num_kv_shared_layers={count} leaves a kind of layer with no cache to share")
    return (
        *caches[:first],
        *(SharedCache(latest[each.window], window=each.window) for each in caches[first:]),
    )


def _describe(spec: ModelSpec, config: Config) -> ModelSpec:
    are_full = [*full_layers(spec, config, 6)[:-1], True]
    spec = as_gemma(spec, config, are_full)
    full = _full_layer_cache(spec, config, are_full)
    num_shared, width = (
        size(config, key) if config[key] else 0
        for key in ("num_kv_shared_layers", "hidden_size_per_layer_input")
    )
    if width and config.get("vocab_size_per_layer_input", spec.vocab_size) != spec.vocab_size:
        raise StartupError("the model's config option vocab_size_per_layer_input must be its vocab_size")
    experts = None
    if flag(config, "enable_moe_block"):
        inner = "moe_intermediate_size" if "moe_intermediate_size" in config else "expert_intermediate_size"
        experts = ExpertSpec(
            "gemma", size(config, "num_experts"), size(config, "top_k_experts"), size(config, inner)
        )
    options = {
        "full_kv_heads": full.num_kv_heads,
        "keys_are_values": flag(config, "attention_k_eq_v"),
        "num_shared_layers": num_shared,
        "widens_shared_layers": flag(config, "use_double_wide_mlp"),
        "per_layer_size": width,
        "reads_tokens": bool(width),
    }
    caches = _shared([cache if cache.window else full for cache in spec.caches], num_shared)
    return replace(
        spec,
        head_dim=full.head_dim,
        caches=caches,
        experts=experts,
        attention_scale=1.0,
        options={**spec.options, **options},
    )


GEMMA4 = replace(
    GEMMA3,
    model_type="gemma4_text",
    layer=Gemma4Layer,
    defaults=_DEFAULTS,
    describe=_describe,
    final_norm_offset=0,
)
GEMMA4_WITH_TOWERS = replace(GEMMA4, model_type="gemma4")
