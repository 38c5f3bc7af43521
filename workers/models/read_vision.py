"""Reads the parts of a config.json that vision models share."""

import json
from typing import Any

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config, section, size
from seriatim.workers.errors import StartupError

_OUTER_KEYS = ("architectures", "model_type", "eos_token_id")


def flatten(config: Config) -> dict[str, Any]:
    """The keys of any text_config, brought to the top."""
    text = section(config, "text_config") if config.get("text_config") is not None else {}
    flat = {**config, **{key: value for key, value in text.items() if key not in _OUTER_KEYS}}
    flat.pop("text_config", None)
    if text:
        flat["text_model_type"] = text.get("model_type")
        flat["tie_word_embeddings"] = any(each.get("tie_word_embeddings") for each in (config, text))
    return flat


def image_token(spec: ModelSpec, config: Config) -> int:
    if (token := size(config, "image_token_id")) >= spec.vocab_size:
        raise StartupError(f"the model's image_token_id, {token}, is outside its vocabulary")
    return token


def tower_config(config: Config, defaults: Config) -> str:
    """The vision_config as JSON, for transformers."""
    tower = {**defaults, **section(config, "vision_config")}
    kept = {key: value for key, value in tower.items() if key != "model_type" and not key.startswith("_")}
    return json.dumps(kept, sort_keys=True)
