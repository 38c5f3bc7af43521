"""GLM-4.5: DeepSeek's experts, under ordinary attention with a partial rope."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers import layers
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config, flag
from seriatim.workers.models.deepseek_v3 import with_grouped_experts
from seriatim.workers.models.family import Block, Family
from seriatim.workers.models.llama import LlamaLayer

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": False,
    "norm_topk_prob": True,
    **dict.fromkeys(("n_shared_experts", "routed_scaling_factor", "n_group", "topk_group"), 1),
    **dict.fromkeys(("first_k_dense_replace", "num_nextn_predict_layers"), 1),
}


class Glm4MoeLayer(LlamaLayer):
    """Only q, k and v may have biases."""

    def load_attention(self, loader: layers.LayerLoader, name: str, index: int) -> Block:
        spec = loader.spec
        return layers.Attention(
            loader, name, index, qkv_bias=spec.attention_bias, head_norm=spec.options["head_norm"]
        )


def _describe(spec: ModelSpec, config: Config) -> ModelSpec:
    return with_grouped_experts(replace(spec, options={"head_norm": flag(config, "use_qk_norm")}), config)


GLM4_MOE = Family("glm4_moe", Glm4MoeLayer, _DEFAULTS, _describe, own_options=("partial_rotary_factor",))
