"""Moving bytes between ranks. Nothing here adds, so the number of ranks cannot change a result."""

from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor


class Communicator(ABC):
    rank: int
    size: int

    @abstractmethod
    def all_gather(self, own: Tensor, out: Tensor) -> None:
        """Fill [ranks, n] with each rank's [n]."""


class SingleRank(Communicator):
    rank, size = 0, 1

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        out[0] = own


class Gloo(Communicator):
    """`store` is a torch store that every rank can reach, and `host` is where this rank listens."""

    def __init__(self, rank: int, size: int, store: Any, host: str, timeout_s: float) -> None:
        self.rank, self.size, self._store = rank, size, store
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()  # The only way to choose the address.
        options._devices, options._threads = [gloo.create_device(hostname=host)], 1
        options._timeout = timedelta(seconds=timeout_s)
        self._group = gloo(store, rank, size, options)

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        self._group.allgather([list(out)], [own]).wait()
