"""Layers that model families share.

Names load on first use. So a family's file can say `layers.Attention`, and still be read without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seriatim.workers.layers.attention import Attention as Attention
    from seriatim.workers.layers.attention_variants import GatedAttention as GatedAttention
    from seriatim.workers.layers.attention_variants import JoinedAttention as JoinedAttention
    from seriatim.workers.layers.attention_variants import ValueNormAttention as ValueNormAttention
    from seriatim.workers.layers.attention_variants import WholeNormAttention as WholeNormAttention
    from seriatim.workers.layers.context import ForwardContext as ForwardContext
    from seriatim.workers.layers.delta_net import GatedDeltaNet as GatedDeltaNet
    from seriatim.workers.layers.gemma_blocks import ExpertsBesideMlp as ExpertsBesideMlp
    from seriatim.workers.layers.gemma_blocks import PerLayerBlock as PerLayerBlock
    from seriatim.workers.layers.gemma_blocks import PerLayerInputs as PerLayerInputs
    from seriatim.workers.layers.latent_attention import LatentAttention as LatentAttention
    from seriatim.workers.layers.loader import LayerLoader as LayerLoader
    from seriatim.workers.layers.mlp import GatedMlp as GatedMlp
    from seriatim.workers.layers.mlp import GatedSharedExpert as GatedSharedExpert
    from seriatim.workers.layers.moe import MixtureOfExperts as MixtureOfExperts
    from seriatim.workers.layers.norm import RmsNorm as RmsNorm

_HOMES = {
    "Attention": "attention",
    "ExpertsBesideMlp": "gemma_blocks",
    "ForwardContext": "context",
    "GatedAttention": "attention_variants",
    "GatedDeltaNet": "delta_net",
    "GatedMlp": "mlp",
    "GatedSharedExpert": "mlp",
    "JoinedAttention": "attention_variants",
    "LatentAttention": "latent_attention",
    "LayerLoader": "loader",
    "MixtureOfExperts": "moe",
    "PerLayerBlock": "gemma_blocks",
    "PerLayerInputs": "gemma_blocks",
    "RmsNorm": "norm",
    "ValueNormAttention": "attention_variants",
    "WholeNormAttention": "attention_variants",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
