"""Mistral: Llama's layer, at most with one window for all. Mistral Small 3 is served as text only."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config
from seriatim.workers.models.family import Family
from seriatim.workers.models.llama import LlamaLayer
from seriatim.workers.models.read_layers import with_any_window
from seriatim.workers.models.read_vision import check_text_model


def _describe(spec: ModelSpec, config: Config) -> ModelSpec:
    check_text_model(config, "mistral")
    return with_any_window(spec, config)


MISTRAL = Family(
    "mistral",
    LlamaLayer,
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    _describe,
    own_options=("sliding_window",),
    nullable=("sliding_window",),
)
MISTRAL3 = replace(
    MISTRAL,
    model_type="mistral3",
    defaults={**MISTRAL.defaults, "sliding_window": 131072, "tie_word_embeddings": True},
    decoder_prefixes=("language_model.model", "model.language_model"),
    unused_prefixes=tuple(
        f"{root}{part}." for root in ("", "model.") for part in ("vision_tower", "multi_modal_projector")
    ),
)
