"""Moving bytes between ranks. Nothing here adds, so the number of ranks cannot change a result."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        with _new_threads_never_preempt():
            options._devices = [gloo.create_device(hostname=host)]
        options._threads, options._timeout = 1, timedelta(seconds=timeout_s)
        self._peers = [(rank + step) % size for step in range(1, size)]
        self._group = gloo(store, rank, size, options)

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        # One direct exchange. Gloo's own all-gather goes round a ring, on another thread.
        transfers = [self._group.recv([out[peer]], peer, 0) for peer in self._peers]
        transfers += [self._group.send([own], peer, 0) for peer in self._peers]
        out[self.rank] = own
        for transfer in transfers:
            transfer.wait()


@contextmanager
def _new_threads_never_preempt() -> Iterator[None]:
    """Gloo's network thread spins on a lock. Taking the holder's core would waste a time slice."""
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # Some sandboxes refuse, and then it is only slower.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
