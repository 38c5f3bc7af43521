"""Phi-3 and Phi-4: Llama's layer with joined projections, and at times LongRoPE or a partial rope."""

from __future__ import annotations

from seriatim.workers import layers
from seriatim.workers.config.values import Config, section
from seriatim.workers.models.family import Block, Family
from seriatim.workers.models.llama import LlamaLayer
from seriatim.workers.models.read_layers import with_any_window

_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


class Phi3Layer(LlamaLayer):
    """It has qkv_proj and gate_up_proj."""

    def load_attention(self, loader: layers.LayerLoader, name: str, index: int) -> Block:
        return layers.JoinedAttention(loader, name, index)

    def load_mlp(self, loader: layers.LayerLoader, name: str, index: int) -> layers.GatedMlp:
        return layers.GatedMlp(loader, f"{name}.mlp", is_joined=True)


def _respell(config: Config) -> Config:
    """The first checkpoints had other names for LongRoPE."""
    respelt = dict(config)
    for key in ("rope_scaling", "rope_parameters"):
        if (rope := section(config, key)).get("rope_type", rope.get("type")) in ("su", "yarn"):
            respelt[key] = rope | {"rope_type": "longrope"}
    return respelt


PHI3 = Family(
    "phi3",
    Phi3Layer,
    _DEFAULTS,
    with_any_window,
    _respell,
    own_options=("sliding_window", "partial_rotary_factor", "original_max_position_embeddings"),
)
