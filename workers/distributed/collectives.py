"""Moving bytes between ranks. Nothing here adds, so the number of ranks cannot change a result."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from seriatim.workers.devices.base import Array, Device


class Communicator(ABC):
    """One rank's collective operations."""

    rank: int
    size: int
    can_be_captured = False  # In a CUDA graph.

    @abstractmethod
    def all_gather(self, own: Tensor, out: Tensor) -> None:
        """Fill [ranks, n] with each rank's [n]."""

    @abstractmethod
    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        """Send row r of [ranks, n] to rank r, and fill row r of `out` from rank r."""

    def send(self, message: Tensor, peer: int) -> None:
        """To a rank that calls `receive` with a contiguous tensor of the same size."""
        raise NotImplementedError

    def receive(self, out: Tensor, peer: int) -> None:
        raise NotImplementedError

    def gather_columns(self, own: Tensor, whole: Tensor) -> bool:
        """Fill [rows, ranks * n] with each rank's [rows, n], if that takes one step, and say if it did."""
        return False

    def watched(self, timeout_s: float) -> AbstractContextManager[None]:
        """Around work that waits on other ranks, so that it raises and does not hang.

        Only a communicator with no time limit of its own has anything to do here.
        """
        return nullcontext()


def gather_ints(ranks: Communicator, device: Device, values: Sequence[int]) -> Array:
    """Every rank's values, as [ranks, n] on the host. It is how the ranks reach a decision together."""
    gathered = device.upload(np.zeros((ranks.size, len(values)), np.int32))
    own = device.upload(np.array(values, np.int32))
    ranks.all_gather(own, gathered)
    return device.download(gathered)()[0]


def check_message(own: Tensor, out: Tensor, size: int, to_each: bool = False) -> None:
    """A library that is given addresses would misread anything else in silence."""
    whole = (
        len(out) == size and own.shape == (out.shape if to_each else out.shape[1:]) and out.dtype == own.dtype
    )
    if not (whole and own.is_contiguous() and out.is_contiguous()):
        raise ValueError(
            f"{size} ranks cannot gather {own.dtype} {tuple(own.shape)} into {out.dtype} {tuple(out.shape)}, "
            "or one of them is not contiguous"
        )


class SingleRank(Communicator):
    """The communicator of an engine with one rank."""

    rank = 0
    size = 1
    can_be_captured = True

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        out[0] = own

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        out.copy_(parts)


class Gloo(Communicator):
    """The communicator of CPU ranks.

    `store` is a torch store that every rank can reach, and `host` is where this rank listens.
    """

    def __init__(self, rank: int, size: int, store: Any, host: str, timeout_s: float) -> None:
        self.rank = rank
        self.size = size
        self._store = store
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()  # The only way to choose the address.
        with _new_threads_never_preempt():
            options._devices = [gloo.create_device(hostname=host)]
        options._threads = 1
        options._timeout = timedelta(seconds=timeout_s)
        self._peers = [(rank + step) % size for step in range(1, size)]
        self._group = gloo(store, rank, size, options)

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        check_message(own, out, self.size)
        self._exchange([own] * self.size, out)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        check_message(parts, out, self.size, to_each=True)
        self._exchange(parts.unbind(), out)

    def send(self, message: Tensor, peer: int) -> None:
        self._group.send([message], peer, 0).wait()

    def receive(self, out: Tensor, peer: int) -> None:
        self._group.recv([out], peer, 0).wait()

    def _exchange(self, parts: Sequence[Tensor], out: Tensor) -> None:
        """Directly with each peer. Gloo's own all-gather goes round a ring, on another thread."""
        transfers = [self._group.recv([out[peer]], peer, 0) for peer in self._peers]
        transfers += [self._group.send([parts[peer]], peer, 0) for peer in self._peers]
        out[self.rank] = parts[self.rank]
        for transfer in transfers:
            transfer.wait()


class ThroughHost(Communicator):
    """A GPU's tensors over gloo. The host waits at every call, so it is only for ranks that share a GPU."""

    def __init__(self, gloo: Gloo, device: Device) -> None:
        self.rank = gloo.rank
        self.size = gloo.size
        self._gloo = gloo
        self._device = device

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        check_message(own, out, self.size)
        self._relay(self._gloo.all_gather, own, out)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        check_message(parts, out, self.size, to_each=True)
        self._relay(self._gloo.all_to_all, parts, out)

    def send(self, message: Tensor, peer: int) -> None:
        self._gloo.send(torch.from_numpy(self._device.download(message.view(torch.uint8))()[0]), peer)

    def receive(self, out: Tensor, peer: int) -> None:
        received = np.empty(out.view(torch.uint8).shape, np.uint8)
        self._gloo.receive(torch.from_numpy(received), peer)
        self._device.upload(received, out.view(torch.uint8))

    def _relay(self, collective: Callable[[Tensor, Tensor], None], own: Tensor, out: Tensor) -> None:
        (message,) = self._device.download(own.view(torch.uint8))()
        received = np.empty((self.size, message.shape[-1]), np.uint8)
        collective(torch.from_numpy(message), torch.from_numpy(received))
        self._device.upload(received, out.view(torch.uint8))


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
