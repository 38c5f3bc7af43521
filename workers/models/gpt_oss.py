"""gpt-oss: experts, attention sinks, and a sliding window in every other layer."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers import layers
from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.config.values import Config, number, size
from seriatim.workers.models.family import Family
from seriatim.workers.models.llama import LlamaLayer
from seriatim.workers.models.read_layers import full_layers, with_windows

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
    experts = ExpertSpec(
        layout="gpt-oss",
        count=size(config, "num_local_experts"),
        per_token=size(config, "num_experts_per_tok"),
        intermediate_size=spec.intermediate_size,
        swiglu=(number(config, "swiglu_alpha"), number(config, "swiglu_limit"), 1.0),
    )
    return replace(with_windows(spec, config, full_layers(spec, config, 2)), experts=experts)


GPT_OSS = Family("gpt_oss", GptOssLayer, _DEFAULTS, _describe, own_options=("sliding_window",))
