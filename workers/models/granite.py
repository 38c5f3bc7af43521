"""Granite 3, dense and with experts: Llama's layer, with four multipliers."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.config.values import Config, number, size
from seriatim.workers.models.family import Family
from seriatim.workers.models.llama import LlamaLayer

_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")


def _with_multipliers(spec: ModelSpec, config: Config) -> ModelSpec:
    return replace(
        spec,
        attention_scale=number(config, "attention_multiplier"),
        embedding_gain=number(config, "embedding_multiplier"),
        residual_gain=number(config, "residual_multiplier"),
        logit_divisor=number(config, "logits_scaling"),
    )


def _with_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    experts = ExpertSpec(
        layout="granite",
        count=size(config, "num_local_experts"),
        per_token=size(config, "num_experts_per_tok"),
        intermediate_size=spec.intermediate_size,
    )
    return replace(_with_multipliers(spec, config), experts=experts)


GRANITE = Family(
    "granite",
    LlamaLayer,
    {"max_position_embeddings": 2048, **dict.fromkeys(_MULTIPLIERS, 1)},
    _with_multipliers,
)
GRANITE_MOE = replace(GRANITE, model_type="granitemoe", describe=_with_experts)
