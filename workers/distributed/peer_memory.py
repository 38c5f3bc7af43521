"""Gathers through the other GPUs' memory, with NCCL for whatever those cannot do."""

import hashlib
import threading
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.triton.peer_gather import MAILBOX_BYTES, MAX_RANKS, VECTOR_BYTES, PeerGather
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.distributed.collectives import Communicator, check_message, gather_ints
from seriatim.workers.distributed.nccl import Nccl

# A longer message is bound by bandwidth and not by latency, and NCCL is tuned for that.
MOST_BYTES = 2 << 20
_ALLOCATION_BYTES = 2 << 20  # CUDA shares memory by blocks of this size, so the mailbox gets whole ones.
CHECK_TIMEOUT_S = 10
# Rows and int32 columns: one program, several with a short last one, and several turns for each.
CHECKED_SHAPES = ((1, 4), (5, 1204), (64, 4096))
CHECK_ROUNDS = 8


def suits_peer_memory(own: Tensor) -> bool:
    return own.nbytes <= MOST_BYTES and own.shape[1] * own.element_size() % VECTOR_BYTES == 0


class PeerMemoryUnusable(Exception):
    """Why the ranks stay with NCCL. Every rank raises it together."""


class PeerMemory(Communicator):
    """A communicator that gathers through peer memory.

    Making one maps every rank's mailbox and checks the kernel against NCCL. `host` names this node.
    """

    can_be_captured = True

    def __init__(self, nccl: Nccl, gpu: Gpu, host: str) -> None:
        self.rank = nccl.rank
        self.size = nccl.size
        self._nccl = nccl
        self._gpu = gpu
        node = int.from_bytes(hashlib.sha256(host.encode()).digest()[:3])
        if len(set(gather_ints(nccl, gpu, [node]).flat)) > 1 or self.size > MAX_RANKS.value:
            raise PeerMemoryUnusable(f"the ranks are on several nodes, or more than {MAX_RANKS.value}")
        self._aborted = torch.empty(1, dtype=torch.int32, pin_memory=True).zero_()
        self._gather = PeerGather(gpu.kernels, self.rank, self._map_mailboxes(), self._aborted)
        nccl.before_abort.append(self._abort)
        self._check()

    def _abort(self) -> None:
        self._aborted.numpy()[0] = 1

    def _agree(self, failure: str | None) -> None:
        failed = gather_ints(self._nccl, self._gpu, [failure is not None]).nonzero()[0]
        if len(failed):
            raise PeerMemoryUnusable(failure or f"it failed on rank {failed[0]}")

    def _map_mailboxes(self) -> list[int]:
        """Every rank's address in this process. They stay mapped for as long as it lives."""
        from cupy.cuda import runtime

        failure = None
        own = 0
        handle = b""
        try:
            own = runtime.malloc(MAILBOX_BYTES + -MAILBOX_BYTES % _ALLOCATION_BYTES)
            runtime.memset(own, 0, MAILBOX_BYTES)
            runtime.deviceSynchronize()
            handle = runtime.ipcGetMemHandle(own)
        except RuntimeError as error:
            failure = f"CUDA cannot share memory here ({error})"
        self._agree(failure)
        handles = gather_ints(self._nccl, self._gpu, list(handle)).astype(np.uint8)
        addresses = []
        try:
            for rank, theirs in enumerate(handles):
                addresses.append(own if rank == self.rank else runtime.ipcOpenMemHandle(theirs.tobytes()))
        except RuntimeError as error:
            failure = f"the GPUs cannot map each other's memory ({error})"
        self._agree(failure)
        return addresses

    def _check(self) -> None:
        """Messages change from round to round and nothing waits between them, so a stale read shows."""
        gpu = self._gpu
        draw = np.random.default_rng(self.rank)
        buffers = [
            (
                gpu.upload(np.zeros(shape, np.int32)),
                gpu.upload(np.zeros((shape[0], self.size * shape[1]), np.int32)),
            )
            for shape in CHECKED_SHAPES
        ]

        def gather_all() -> None:
            for own, whole in buffers:
                self._gather(own, whole)

        with gpu.kernels.compiling():
            gather_all()
        self._agree(None)  # Every rank has compiled it, so from here a wait is short.
        timer = threading.Timer(CHECK_TIMEOUT_S, self._abort)
        timer.start()
        (replay,) = gpu.capture([gather_all])
        downloads = []
        for _ in range(CHECK_ROUNDS):
            for own, _ in buffers:
                gpu.upload(draw.integers(-(2**31), 2**31, own.shape, np.int32), own)
            replay()
            for own, whole in buffers:
                expected = whole.new_empty(self.size, *own.shape)
                self._nccl.all_gather(own, expected)
                downloads.append(gpu.download(whole, expected))
        results = [wait() for wait in downloads]
        timer.cancel()
        timer.join()
        if self._aborted.numpy()[0]:
            self._agree(f"a gather did not end within {CHECK_TIMEOUT_S} s")
        elif not all(np.array_equal(ours, np.concatenate(theirs, axis=1)) for ours, theirs in results):
            self._agree("a gather gave other bytes than NCCL's")
        else:
            self._agree(None)

    def gather_columns(self, own: Tensor, whole: Tensor) -> bool:
        if not suits_peer_memory(own):
            return False
        self._nccl.raise_if_aborted()
        self._gather(own, whole)
        return True

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        check_message(own, out, self.size)
        if not self.gather_columns(own.view(1, -1), out.view(1, -1)):
            self._nccl.all_gather(own, out)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        self._nccl.all_to_all(parts, out)

    def watched(self, timeout_s: float) -> AbstractContextManager[None]:
        return self._nccl.watched(timeout_s)
