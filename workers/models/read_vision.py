"""Parting a vision model's config into that of a plain decoder, and what its images need."""

import json
from dataclasses import replace
from typing import Any

from seriatim.workers.config.model import ModelSpec, VisionSpec
from seriatim.workers.config.values import Config, listed, section, size
from seriatim.workers.errors import StartupError

_OUTER_KEYS = ("architectures", "model_type", "eos_token_id")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")


def flatten(config: Config) -> dict[str, Any]:
    """The keys of any text_config, brought to the top."""
    text = section(config, "text_config") if config.get("text_config") is not None else {}
    flat = {**config, **{key: value for key, value in text.items() if key not in _OUTER_KEYS}}
    flat.pop("text_config", None)
    if text:
        flat["text_model_type"] = text.get("model_type")
        flat["tie_word_embeddings"] = any(each.get("tie_word_embeddings") for each in (config, text))
    return flat


def without_mrope(config: Config) -> Config:
    """With the rope described as text alone sees it, and its sections as a key of their own."""
    plain = dict(config)
    for key in _ROPE_KEYS:
        if rope := section(config, key):
            plain["mrope_section"] = rope.pop("mrope_section", plain["mrope_section"])
            plain[key] = {name: "default" if value == "mrope" else value for name, value in rope.items()}
    return plain


def with_qwen_vision(spec: ModelSpec, config: Config) -> ModelSpec:
    sections, pairs = listed(config, "mrope_section"), spec.head_dim // 2
    if len(sections) != 3 or not all(type(s) is int and s >= 0 for s in sections) or sum(sections) != pairs:
        raise StartupError(
            f"the model's mrope_section must be 3 counts that add up to {pairs}, not {sections}"
        )
    vision = VisionSpec(
        "qwen",
        *_shared(spec, config, {}),
        decoder_prefixes=("model", "model.language_model"),
        tower_prefixes=("visual.", "model.visual."),
        rope_sections=tuple(sections),
    )
    return replace(spec, vision=vision)


def with_idefics_vision(spec: ModelSpec, config: Config) -> ModelSpec:
    if config.get("text_model_type", "llama") != "llama":
        raise StartupError(f"the model's text_config is of type {config['text_model_type']!r}, and not llama")
    vision = VisionSpec(
        "idefics",
        *_shared(spec, config, {"patch_size": 32}),
        decoder_prefixes=("model.text_model",),
        tower_prefixes=("model.vision_model.", "model.connector."),
        shuffle=size(config, "scale_factor"),
    )
    return replace(spec, vision=vision)


def _shared(spec: ModelSpec, config: Config, defaults: Config) -> tuple[int, int, str]:
    if (token := size(config, "image_token_id")) >= spec.vocab_size:
        raise StartupError(f"the model's image_token_id, {token}, is outside its vocabulary")
    tower = {**defaults, **section(config, "vision_config")}
    kept = {key: value for key, value in tower.items() if key != "model_type" and not key.startswith("_")}
    return token, spec.hidden_size, json.dumps(kept, sort_keys=True)
