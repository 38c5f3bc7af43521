"""Qwen2 and Qwen2.5."""

from __future__ import annotations

from seriatim.workers import layers
from seriatim.workers.models.family import Family
from seriatim.workers.models.llama import LlamaLayer


class Qwen2Layer(LlamaLayer):
    """Llama's layer, with biases on q, k and v."""

    def load_attention(self, loader: layers.LayerLoader, name: str, index: int) -> layers.Attention:
        return layers.Attention(loader, name, index, qkv_bias=True)


# Its config names a window even when use_sliding_window is off.
QWEN2 = Family("qwen2", Qwen2Layer, {"max_position_embeddings": 32768}, own_options=("sliding_window",))
