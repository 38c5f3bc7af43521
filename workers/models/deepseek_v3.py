"""DeepSeek-V3 and Kimi K2: latent attention, shared experts, and routing by sigmoids within groups."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from seriatim.workers import layers
from seriatim.workers.config.cache import AttentionCache
from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.config.rope_scaling import YarnScaling, rope_options, yarn_gain
from seriatim.workers.config.values import Config, flag, number, size
from seriatim.workers.errors import StartupError
from seriatim.workers.models.family import Block, Family
from seriatim.workers.models.llama import LlamaLayer
from seriatim.workers.models.read_vision import check_text_model

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}


class DeepseekV3Layer(LlamaLayer):
    """Llama's layer, with latent attention."""

    def load_attention(self, loader: layers.LayerLoader, name: str, index: int) -> Block:
        return layers.LatentAttention(loader, name, index)


def _count(config: Config, key: str) -> int:
    return size(config, key) if config.get(key) else 0


def with_grouped_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    inner = size(config, "moe_intermediate_size")
    count, groups, top = (size(config, key) for key in ("n_routed_experts", "n_group", "topk_group"))
    experts = ExpertSpec(
        layout="qwen",
        count=count,
        per_token=size(config, "num_experts_per_tok"),
        intermediate_size=inner,
        normalize=flag(config, "norm_topk_prob"),
        dense_layers=tuple(range(min(spec.num_layers, _count(config, "first_k_dense_replace")))),
        shared_size=inner * _count(config, "n_shared_experts"),
        gain=number(config, "routed_scaling_factor"),
        groups=(groups, top),
    )
    if count % groups or top > groups or count // groups < 2 or top * (count // groups) < experts.per_token:
        raise StartupError(
            f"topk_group={top} of n_group={groups} cannot give a token {experts.per_token} of {count} experts"
        )
    options = {**spec.options, "num_draft_layers": _count(config, "num_nextn_predict_layers")}
    return replace(spec, experts=experts, options=options)


def _describe(spec: ModelSpec, config: Config) -> ModelSpec:
    check_text_model(config, "deepseek_v3", "kimi_k2")
    options: dict[str, Any] = {
        key: size(config, key) for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    }
    options |= {
        "q_lora_rank": _count(config, "q_lora_rank"),
        "rope_interleave": flag(config, "rope_interleave"),
    }
    latent = options["kv_lora_rank"]
    scale = (spec.head_dim + options["qk_nope_head_dim"]) ** -0.5
    if isinstance(spec.rope_scaling, YarnScaling) and (rope := rope_options(config)).get("mscale_all_dim"):
        scale *= yarn_gain(spec.rope_scaling.factor, number(rope, "mscale_all_dim")) ** 2
    caches = (AttentionCache(spec.head_dim + latent, 1, latent),) * spec.num_layers
    return with_grouped_experts(replace(spec, caches=caches, attention_scale=scale, options=options), config)


DEEPSEEK_V3 = Family(
    "deepseek_v3",
    DeepseekV3Layer,
    _DEFAULTS,
    _describe,
    lambda config: {
        **config,
        "head_dim": config["qk_rope_head_dim"],
        "num_key_value_heads": config.get("num_attention_heads"),
    },
    own_options=("mscale", "mscale_all_dim"),
    nullable=("q_lora_rank",),
)
KIMI_K2_5 = replace(
    DEEPSEEK_V3,
    model_type="kimi_k25",
    decoder_prefixes=("language_model.model", "model.language_model"),
    unused_prefixes=tuple(
        f"{root}{part}." for root in ("", "model.") for part in ("vision_tower", "mm_projector")
    ),
)
