"""Qwen3-VL: Qwen3's decoder, with an interleaved multimodal rope. Its tower is in `vision/qwen.py`."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from seriatim.workers.config.model import ModelSpec, VisionSpec
from seriatim.workers.config.rope_scaling import rope_options
from seriatim.workers.config.values import Config, flag, listed, section
from seriatim.workers.errors import StartupError
from seriatim.workers.models.family import Family
from seriatim.workers.models.qwen3 import QWEN3, QWEN3_MOE
from seriatim.workers.models.read_vision import image_token, rope_sections, tower_config

_ROPE_OPTIONS = ("mrope_section", "mrope_interleaved")


def with_tower(spec: ModelSpec, config: Config, kind: Literal["qwen3", "qwen3.5"]) -> ModelSpec:
    rope = {"mrope_section": config["mrope_section"], "mrope_interleaved": True, **rope_options(config)}
    if not flag(rope, "mrope_interleaved"):
        raise StartupError("the model's config option mrope_interleaved=False is not supported")
    deep = {"deepstack_visual_indexes": [8, 16, 24]} if kind == "qwen3" else {}
    count = len(listed(deep | section(config, "vision_config"), "deepstack_visual_indexes")) if deep else 0
    if count >= spec.num_layers:
        raise StartupError(
            f"the model's deepstack_visual_indexes has {count} parts, for {spec.num_layers} layers"
        )
    vision = VisionSpec(
        kind=kind,
        image_token=image_token(spec, config),
        width=spec.hidden_size * (1 + count),
        tower_config=tower_config(config, {"patch_size": 16}),
        decoder_prefixes=("model.language_model", "model"),
        tower_prefixes=("model.visual.", "visual."),
        rope_sections=rope_sections(spec, rope),
        interleaves_rope=True,
    )
    return replace(spec, vision=vision)


def seeing(family: Family, model_type: str, kind: Literal["qwen3", "qwen3.5"], defaults: Config) -> Family:
    """The same decoder, with the tower."""
    return replace(
        family,
        model_type=model_type,
        defaults={**family.defaults, **defaults},
        describe=lambda spec, config: with_tower(family.describe(spec, config), config, kind),
        own_options=(*family.own_options, *_ROPE_OPTIONS),
    )


_DEFAULTS = {
    "rope_theta": 5e5,
    "max_position_embeddings": 128000,
    "mrope_section": [24, 20, 20],
    "image_token_id": 151655,
}
QWEN3_VL = seeing(QWEN3, "qwen3_vl", "qwen3", _DEFAULTS)
QWEN3_VL_MOE = seeing(
    replace(QWEN3_MOE, respell=lambda config: {**config, "norm_topk_prob": True}),
    "qwen3_vl_moe",
    "qwen3",
    _DEFAULTS,
)
