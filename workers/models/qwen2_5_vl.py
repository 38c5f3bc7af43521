"""Qwen2.5-VL: Qwen2's decoder, with a multimodal rope. Its tower is in `vision/qwen.py`."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers.config.model import ModelSpec, VisionSpec
from seriatim.workers.config.values import Config, section
from seriatim.workers.models.qwen2 import QWEN2
from seriatim.workers.models.read_vision import image_token, rope_sections, tower_config

_DEFAULTS = {
    **QWEN2.defaults,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "mrope_section": [16, 24, 24],
    "image_token_id": 151655,
}


def _without_mrope(config: Config) -> Config:
    """With the rope described as text alone sees it, and its sections as a key of their own."""
    plain = dict(config)
    for key in ("rope_scaling", "rope_parameters"):
        if rope := section(config, key):
            plain["mrope_section"] = rope.pop("mrope_section", plain["mrope_section"])
            plain[key] = {name: "default" if value == "mrope" else value for name, value in rope.items()}
    return plain


def _with_vision(spec: ModelSpec, config: Config) -> ModelSpec:
    vision = VisionSpec(
        kind="qwen",
        image_token=image_token(spec, config),
        width=spec.hidden_size,
        tower_config=tower_config(config, {}),
        decoder_prefixes=("model", "model.language_model"),
        tower_prefixes=("visual.", "model.visual."),
        rope_sections=rope_sections(spec, config),
    )
    return replace(spec, vision=vision)


QWEN2_5_VL = replace(
    QWEN2, model_type="qwen2_5_vl", defaults=_DEFAULTS, describe=_with_vision, respell=_without_mrope
)
