"""OLMo 2, whose norms come after each block."""

from __future__ import annotations

from seriatim.workers import layers
from seriatim.workers.models.family import Family


class Olmo2Layer:
    """Attention and a gated MLP, each on the residual stream as it is."""

    def __init__(self, loader: layers.LayerLoader, name: str, index: int) -> None:
        bias = loader.spec.attention_bias
        self.self_attn = layers.WholeNormAttention(
            loader, f"{name}.self_attn", index, qkv_bias=bias, output_bias=bias
        )
        self.post_attention_layernorm = layers.RmsNorm(loader, f"{name}.post_attention_layernorm")
        self.mlp = layers.GatedMlp(loader, f"{name}.mlp")
        self.post_feedforward_layernorm = layers.RmsNorm(loader, f"{name}.post_feedforward_layernorm")

    def forward(self, step: layers.ForwardContext) -> None:
        step.residual.add(self.post_attention_layernorm(step, self.self_attn(step, step.residual.plain())))
        step.residual.add(self.post_feedforward_layernorm(step, self.mlp(step, step.residual.plain())))


OLMO2 = Family("olmo2", Olmo2Layer, {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5})
