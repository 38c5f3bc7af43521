"""Fixed buffers for activations, including those that the ranks compute in parts."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from seriatim.kernels.interface import Kernels
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.distributed.sharding import Split

_T = TypeVar("_T")


@dataclass(frozen=True)
class Columns:
    """Some rows of an activation. Write this rank's columns to `own`, then `gather` the whole."""

    own: Tensor
    whole: Tensor
    outgoing: Tensor
    incoming: Tensor
    copies: Sequence[tuple[Tensor, Tensor]]
    is_even: bool = False  # There are several ranks, and each has as many columns.

    def gather(self, communicator: Communicator) -> Tensor:
        if self.is_even and communicator.gather_columns(self.own, self.whole):
            return self.whole
        if self.copies:
            communicator.all_gather(self.outgoing, self.incoming)
            for target, source in self.copies:
                target.copy_(source)
        return self.whole


class ColumnBuffer:
    """An activation whose columns are split over the ranks.

    With one rank, its own columns are the whole and nothing is copied.
    """

    def __init__(
        self, split: Split, rank: int, max_rows: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._split = split
        self._rank = rank
        self._widest = max(map(len, split))  # Uneven shards travel padded to this.
        self._even = min(map(len, split)) == self._widest
        self._whole = torch.empty(max_rows, split[-1].stop, dtype=dtype, device=device)
        message = max_rows * self._widest if len(split) > 1 else 0
        self._outgoing = self._whole.new_empty(message)
        self._incoming = self._whole.new_empty(len(split) * message)

    def rows(self, count: int) -> Columns:
        whole = self._whole[:count]
        if len(self._split) == 1:
            return Columns(whole, whole, self._outgoing, self._incoming, ())

        def shard(message: Tensor, part: range) -> Tensor:
            return message[: count * len(part)].view(count, len(part))

        outgoing = self._outgoing[: count * self._widest]
        incoming = self._incoming[: len(self._split) * len(outgoing)].view(len(self._split), -1)
        if self._even:  # One copy does it, and on a GPU each is a kernel.
            parts = incoming.view(-1, count, self._widest).transpose(0, 1)
            copies = [(whole.view(parts.shape), parts)]
        else:
            copies = [
                (whole[:, part.start : part.stop], shard(message, part))
                for part, message in zip(self._split, incoming, strict=True)
            ]
        return Columns(
            shard(outgoing, self._split[self._rank]), whole, outgoing, incoming, copies, self._even
        )


class Workspace:
    """The activation buffers of one model. Layers that ask for the same name and shape share one.

    They are made once, at their largest, because a CUDA graph or a recorded pass holds their addresses.
    """

    def __init__(self, kernels: Kernels, rank: int, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.device = kernels.device
        self._kernels = kernels
        self._rank = rank
        self._shared: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._shared:
            self._shared[key] = make()
        made: _T = self._shared[key]
        return made

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None, per_token: int = 1) -> Tensor:
        """[max_tokens * per_token, width], by default in the activations' dtype."""
        kind = dtype or self._kernels.activation_dtype
        make = partial(
            torch.empty, self.max_tokens * per_token, width, dtype=kind, device=self._kernels.device
        )
        return self.shared((name, width, kind, per_token), make)

    def columns(self, name: str, split: Split) -> ColumnBuffer:
        """The same for an activation of which each rank computes its part of `split`."""
        kernels = self._kernels
        make = partial(
            ColumnBuffer, split, self._rank, self.max_tokens, kernels.activation_dtype, kernels.device
        )
        return self.shared((name, split), make)
