"""Moving bytes between ranks. Nothing here adds, so the number of ranks cannot change a result."""

import socket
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


class Rendezvous:
    """Where the ranks of one group find each other. Rank 0 keeps it open."""

    def __init__(self, host: str) -> None:
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        self.address: tuple[str, int] = (host, listener.getsockname()[1])
        self._store = dist.TCPStore(
            *self.address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


class Gloo(Communicator):
    def __init__(
        self, rank: int, size: int, host: str, rendezvous: tuple[str, int], timeout_s: float
    ) -> None:
        self.rank, self.size = rank, size
        timeout = timedelta(seconds=timeout_s)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()  # The only way to choose the address that gloo listens on.
        options._devices, options._threads, options._timeout = [gloo.create_device(hostname=host)], 1, timeout
        self._group = gloo(dist.TCPStore(*rendezvous, timeout=timeout), rank, size, options)

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        self._group.allgather([list(out)], [own]).wait()
