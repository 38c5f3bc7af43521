"""Reads the parts of a config.json that vision models share."""

import json
from typing import Any

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config, listed, section, size
from seriatim.workers.errors import StartupError

_OUTER_KEYS = ("architectures", "model_type", "eos_token_id")


def flatten(config: Config) -> dict[str, Any]:
    """The keys of any text_config, brought to the top."""
    text = section(config, "text_config") if config.get("text_config") is not None else {}
    flat = {**config, **{key: value for key, value in text.items() if key not in _OUTER_KEYS}}
    flat.pop("text_config", None)
    if text:
        flat["text_model_type"] = text.get("model_type")
        if "tie_word_embeddings" in flat:
            flat["tie_word_embeddings"] = any(each.get("tie_word_embeddings") for each in (config, text))
    return flat


def check_text_model(config: Config, *kinds: str) -> None:
    if config.get("text_model_type", kinds[0]) not in kinds:
        raise StartupError(
            f"the model's text_config is of type {config['text_model_type']!r}, and not {kinds[0]}"
        )


def image_token(spec: ModelSpec, config: Config) -> int:
    if (token := size(config, "image_token_id")) >= spec.vocab_size:
        raise StartupError(f"the model's image_token_id, {token}, is outside its vocabulary")
    return token


def rope_sections(spec: ModelSpec, config: Config) -> tuple[int, ...]:
    sections = listed(config, "mrope_section")
    pairs = (spec.rotary_dim or spec.head_dim) // 2
    if len(sections) != 3 or not all(type(s) is int and s >= 0 for s in sections) or sum(sections) != pairs:
        raise StartupError(
            f"the model's mrope_section must be 3 counts that add up to {pairs}, not {sections}"
        )
    return tuple(sections)


def tower_config(config: Config, defaults: Config) -> str:
    """The vision_config as JSON, for transformers."""
    tower = {**defaults, **section(config, "vision_config")}
    kept = {key: value for key, value in tower.items() if key != "model_type" and not key.startswith("_")}
    return json.dumps(kept, sort_keys=True)
