"""Llama, whose pre-norm layer most other families build on."""

from __future__ import annotations

from seriatim.workers import layers
from seriatim.workers.models.family import Block, Family


class LlamaLayer:
    """Attention and then a gated MLP, each on a norm of the residual stream.

    A family with the same order of blocks overrides `load_attention` or `load_mlp`.
    """

    norm_offset = 0.0

    def __init__(self, loader: layers.LayerLoader, name: str, index: int) -> None:
        self.input_layernorm = layers.RmsNorm(loader, f"{name}.input_layernorm", offset=self.norm_offset)
        self.self_attn = self.load_attention(loader, f"{name}.self_attn", index)
        self.post_attention_layernorm = layers.RmsNorm(
            loader, f"{name}.post_attention_layernorm", offset=self.norm_offset
        )
        self.mlp = self.load_mlp(loader, name, index)
        experts = loader.spec.experts_of(index)
        self.shared_expert = (
            self.load_shared_expert(loader, name, experts.shared_size)
            if experts and experts.shared_size
            else None
        )

    def load_attention(self, loader: layers.LayerLoader, name: str, index: int) -> Block:
        bias = loader.spec.attention_bias
        return layers.Attention(loader, name, index, qkv_bias=bias, output_bias=bias)

    def load_mlp(
        self, loader: layers.LayerLoader, name: str, index: int
    ) -> layers.GatedMlp | layers.MixtureOfExperts:
        """Experts in its place, if the spec gives this layer any."""
        if experts := loader.spec.experts_of(index):
            return layers.MixtureOfExperts(loader, name, index, experts)
        return layers.GatedMlp(loader, f"{name}.mlp", bias=loader.spec.mlp_bias)

    def load_shared_expert(self, loader: layers.LayerLoader, name: str, size: int) -> Block:
        return layers.GatedMlp(loader, f"{name}.mlp.shared_experts", size=size)

    def forward(self, step: layers.ForwardContext) -> None:
        x = step.residual.normed(self.input_layernorm)
        step.residual.add(self.self_attn(step, x))
        x = step.residual.normed(self.post_attention_layernorm)
        step.residual.add(self.mlp(step, x))
        if self.shared_expert:
            step.residual.add(self.shared_expert(step, x))


LLAMA = Family("llama", LlamaLayer, {"max_position_embeddings": 2048})
