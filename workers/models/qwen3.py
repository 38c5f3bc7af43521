"""Qwen3, dense and with experts."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers import layers
from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.config.values import Config, flag, listed, size
from seriatim.workers.models.llama import LlamaLayer
from seriatim.workers.models.qwen2 import QWEN2


class Qwen3Layer(LlamaLayer):
    """Llama's layer, with a norm on each query and key head."""

    def load_attention(self, loader: layers.LayerLoader, name: str, index: int) -> layers.Attention:
        bias = loader.spec.attention_bias
        return layers.Attention(loader, name, index, qkv_bias=bias, output_bias=bias, head_norm=True)


def with_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    step = size(config, "decoder_sparse_step")
    dense = listed(config, "mlp_only_layers")
    experts = ExpertSpec(
        layout="qwen",
        count=size(config, "num_local_experts" if "num_local_experts" in config else "num_experts"),
        per_token=size(config, "num_experts_per_tok"),
        intermediate_size=size(config, "moe_intermediate_size"),
        normalize=flag(config, "norm_topk_prob"),
        dense_layers=tuple(layer for layer in range(spec.num_layers) if layer in dense or (layer + 1) % step),
    )
    return replace(spec, experts=experts)


QWEN3 = replace(QWEN2, model_type="qwen3", layer=Qwen3Layer, defaults={**QWEN2.defaults, "head_dim": 128})
QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    defaults={**QWEN2.defaults, "decoder_sparse_step": 1, "norm_topk_prob": False},
    describe=with_experts,
)
