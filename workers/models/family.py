"""What a model family provides: how to read its config.json, and its decoder layer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from seriatim.workers import layers
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config

if TYPE_CHECKING:
    from torch import Tensor

Block = Callable[["layers.ForwardContext", "Tensor"], "Tensor"]  # From [tokens, hidden] to the same.


class DecoderLayer(Protocol):
    """One layer of a decoder.

    Its constructor takes a `LayerLoader`, its name in the checkpoint and its index.
    """

    def forward(self, step: "layers.ForwardContext") -> None:
        """Add this layer's blocks to `step.residual`."""


@dataclass(frozen=True)
class Family:
    """One architecture. `read_spec` reads the usual sizes, and refuses any option that nobody honours."""

    model_type: str
    layer: Callable[["layers.LayerLoader", str, int], DecoderLayer]
    defaults: Config = field(default_factory=dict)  # What transformers assumes when config.json is silent.
    # Adds the family's own options to the spec of a plain decoder of the same sizes.
    describe: Callable[[ModelSpec, Config], ModelSpec] = lambda spec, config: spec
    # Rewrites the config into the usual spelling, before anything is read from it.
    respell: Callable[[Config], Config] = lambda config: config
    own_options: tuple[str, ...] = ()  # Those that would be refused, and that it honours or knows to be idle.
    nullable: tuple[str, ...] = ()  # Options for which null means none, and not the default.
    final_norm_offset: float = 0
    # Where a checkpoint may keep the decoder, and what else it may hold that is never run.
    decoder_prefixes: tuple[str, ...] = ("model",)
    unused_prefixes: tuple[str, ...] = ()
