"""What a model family provides: how to read its config.json, and its decoder layer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from seriatim.workers import layers
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config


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
