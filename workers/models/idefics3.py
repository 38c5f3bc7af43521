"""Idefics3 and SmolVLM: Llama's decoder. Their tower is in `vision/idefics.py`."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers.config.model import ModelSpec, VisionSpec
from seriatim.workers.config.values import Config, size
from seriatim.workers.models.family import Family
from seriatim.workers.models.llama import LlamaLayer
from seriatim.workers.models.read_vision import check_text_model, image_token, tower_config

# A text_config leaves out even the sizes that are Llama's defaults.
_DEFAULTS = {
    "max_position_embeddings": 2048,
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "image_token_id": 128257,
    "scale_factor": 2,
}


def _with_vision(spec: ModelSpec, config: Config) -> ModelSpec:
    check_text_model(config, "llama")
    vision = VisionSpec(
        kind="idefics",
        image_token=image_token(spec, config),
        width=spec.hidden_size,
        tower_config=tower_config(config, {"patch_size": 32}),
        decoder_prefixes=("model.text_model",),
        tower_prefixes=("model.vision_model.", "model.connector."),
        shuffle=size(config, "scale_factor"),
    )
    return replace(spec, vision=vision)


IDEFICS3 = Family("idefics3", LlamaLayer, _DEFAULTS, _with_vision)
SMOLVLM = replace(IDEFICS3, model_type="smolvlm")
