"""What a layer is given for one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata, Kernels, KVCache, Rope
from seriatim.kernels.lora import Groups
from seriatim.kernels.recurrent import RecurrentState
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.layers.buffers import ColumnBuffer, Columns
from seriatim.workers.layers.residual import ResidualStream


class AdapterRows(NamedTuple):
    """Which LoRA slot each of a pass's tokens has."""

    slots: Tensor  # [tokens], -1 for none
    groups: Groups


@dataclass
class ForwardContext:
    """One pass's residual stream, positions, caches and ranks.

    A layer asks for each buffer once, and writes it once, since a trainer keeps what was written.
    """

    kernels: Kernels
    ranks: Communicator
    num_tokens: int
    residual: ResidualStream
    rope: Rope
    metadata: Sequence[AttentionMetadata]  # One for each block table.
    caches: Sequence[KVCache]  # The tensors of the model's `CacheLayout`,
    states: Sequence[RecurrentState] = ()  # and its states.
    adapters: AdapterRows | None = None
    kept: dict[str, Tensor] = field(default_factory=dict)  # For later layers. "tokens" has the pass's ids.
    _views: dict[int, Any] = field(default_factory=dict)  # Every layer asks for the same.

    def rows(self, buffer: Tensor, per_token: int = 1) -> Tensor:
        """This pass's part of a buffer of the workspace."""
        if id(buffer) not in self._views:
            self._views[id(buffer)] = buffer[: self.num_tokens * per_token]
        view: Tensor = self._views[id(buffer)]
        return view

    def columns(self, buffer: ColumnBuffer, per_token: int = 1) -> Columns:
        if id(buffer) not in self._views:
            self._views[id(buffer)] = buffer.rows(self.num_tokens * per_token)
        view: Columns = self._views[id(buffer)]
        return view
