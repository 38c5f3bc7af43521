"""Layers that model families share.

Names load on first use. So a family's file can say `layers.Attention`, and still be read without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seriatim.workers.layers.attention import Attention as Attention
    from seriatim.workers.layers.context import ForwardContext as ForwardContext
    from seriatim.workers.layers.loader import LayerLoader as LayerLoader
    from seriatim.workers.layers.mlp import GatedMlp as GatedMlp
    from seriatim.workers.layers.moe import MixtureOfExperts as MixtureOfExperts
    from seriatim.workers.layers.norm import RmsNorm as RmsNorm

_HOMES = {
    "Attention": "attention",
    "ForwardContext": "context",
    "GatedMlp": "mlp",
    "LayerLoader": "loader",
    "MixtureOfExperts": "moe",
    "RmsNorm": "norm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
