"""gpt-oss: experts, attention sinks, and a sliding window in every other layer."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers import layers
from seriatim.workers.config.cache import AttentionCache
from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.config.values import Config, listed, number, size
from seriatim.workers.errors import StartupError
from seriatim.workers.models.family import Family
from seriatim.workers.models.llama import LlamaLayer

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "sliding_window": 128,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


class GptOssLayer(LlamaLayer):
    """Llama's layer, with a sink for each attention head."""

    def load_attention(self, loader: layers.LayerLoader, name: str, index: int) -> layers.Attention:
        bias = loader.spec.attention_bias
        return layers.Attention(loader, name, index, qkv_bias=bias, output_bias=bias, sinks=True)


def _describe(spec: ModelSpec, config: Config) -> ModelSpec:
    kinds = listed(config, "layer_types") or ["sliding_attention", "full_attention"] * spec.num_layers
    if len(kinds) < spec.num_layers:
        raise StartupError(f"the model's layer_types lists {len(kinds)} of its {spec.num_layers} layers")
    window = size(config, "sliding_window")
    caches = tuple(
        AttentionCache(spec.head_dim, window=window if kind == "sliding_attention" else None)
        for kind in kinds[: spec.num_layers]
    )
    experts = ExpertSpec(
        layout="gpt-oss",
        count=size(config, "num_local_experts"),
        per_token=size(config, "num_experts_per_tok"),
        intermediate_size=spec.intermediate_size,
        swiglu=(number(config, "swiglu_alpha"), number(config, "swiglu_limit"), 1.0),
    )
    return replace(spec, caches=caches, experts=experts)


GPT_OSS = Family("gpt_oss", GptOssLayer, _DEFAULTS, _describe, own_options=("sliding_window",))
