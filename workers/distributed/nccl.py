"""NCCL through cupy, on torch's current stream, so that collectives are captured with the kernels."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from seriatim.workers.devices.base import Device
from seriatim.workers.distributed.collectives import Communicator, check_message
from seriatim.workers.distributed.watchdog import Watchdog
from seriatim.workers.errors import StartupError

START_TIMEOUT_S = 55.0
_POLL_S = 0.2
_TRIAL_INTS = 1 << 16
_T = TypeVar("_T")


def import_nccl() -> Any:
    try:
        from cupy.cuda import nccl

        nccl.get_version()  # cupy also imports with no NCCL library, and then lacks this.
    except (ImportError, AttributeError, RuntimeError) as error:
        extra = "nccl-cu12" if str(torch.version.cuda).startswith("12") else "nccl"
        reason = " ".join(str(error).split())
        raise StartupError(
            f"--tensor-parallel-size over GPUs needs NCCL through cupy ({reason}). Install Seriatim with "
            f"its {extra} extra on every GPU node: pip install '.[{extra}]'"
        ) from None
    return nccl


def interface_of(host: str) -> str | None:
    if host.startswith("127."):
        return "lo"
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(each.address == host for each in own)), None)


def _within(seconds: float, work: Callable[[], _T], stage: Callable[[], str]) -> _T:
    """Each stage gets that long.

    It runs on a thread that can be left behind: as it starts, NCCL waits for ever and may not heed an abort.
    """
    done: Future[_T] = Future()
    gpu = torch.cuda.current_device()

    def run() -> None:
        try:
            torch.cuda.set_device(gpu)
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="nccl-start", daemon=True).start()
    current = stage()
    deadline = time.monotonic() + seconds
    while not wait([done], _POLL_S).done:
        if stage() != current:
            current = stage()
            deadline = time.monotonic() + seconds
        elif time.monotonic() > deadline:
            raise TimeoutError
    return done.result()


class Nccl(Communicator):
    """The communicator of GPU ranks.

    Each rank's current GPU must be its own. `store` reaches every rank, and `host` is this node.
    """

    can_be_captured = True

    def __init__(self, rank: int, size: int, store: Any, host: str, device: Device) -> None:
        self.rank = rank
        self.size = size
        if interface := interface_of(host):  # NCCL would listen on the first outward one.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self._nccl = import_nccl()
        self._bytes = self._nccl.NCCL_UINT8
        self.before_abort: list[Callable[[], None]] = []
        # A rank may be slow to start. The time limit runs from when all are here, so it is NCCL's alone.
        store.set(f"nccl/{rank}", self._nccl.get_unique_id() if rank == 0 else b"here")
        unique_id, *_ = [bytes(store.get(f"nccl/{each}")) for each in range(size)]
        self._stage = "joining them"
        try:
            _within(START_TIMEOUT_S, partial(self._start, unique_id, device), lambda: self._stage)
        except (TimeoutError, RuntimeError) as error:
            reason = str(error) or f"no answer in {START_TIMEOUT_S:g} s"
            raise StartupError(
                f"NCCL could not connect {size} ranks, and stopped at {self._stage} ({reason}). Check that "
                "NCCL_SOCKET_IFNAME names an interface that reaches every node. NCCL_P2P_DISABLE=1 avoids a "
                "broken link between GPUs, and NCCL_DEBUG=INFO says more"
            ) from None

    def _start(self, unique_id: bytes, device: Device) -> None:
        """NCCL connects at the first call of each kind, so every kind that serving makes is made here."""
        self._group = self._nccl.NcclCommunicator(self.size, unique_id, self.rank)
        self._watchdog = Watchdog(self._group.check_async_error, self._abort)
        parts = device.upload(np.full((self.size, _TRIAL_INTS), self.rank, np.int32))
        out = device.upload(np.full((self.size, _TRIAL_INTS), -1, np.int32))

        def gather() -> None:
            self.all_gather(parts[0], out)

        def replay_a_gather() -> None:
            (replay,) = device.capture([gather])
            out.fill_(-1)
            replay()
            torch.cuda.synchronize()  # The graph must outlive its run.

        trials: list[tuple[str, Callable[[], None]]] = [
            ("the first gather", gather),
            ("the first exchange", partial(self.all_to_all, parts, out)),
            ("the first gather in a CUDA graph", replay_a_gather),
        ]
        for stage, call in trials:
            self._stage = stage
            out.fill_(-1)
            call()
            if (device.download(out)()[0] != np.arange(self.size)[:, None]).any():
                raise RuntimeError("it delivered the wrong bytes")

    def _abort(self) -> None:
        for callback in self.before_abort:
            callback()
        self._group.abort()

    def raise_if_aborted(self) -> None:
        self._watchdog.raise_if_aborted()

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        check_message(own, out, self.size)
        self.raise_if_aborted()  # An abort frees the communicator.
        stream = torch.cuda.current_stream().cuda_stream
        self._group.allGather(own.data_ptr(), out.data_ptr(), own.nbytes, self._bytes, stream)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        check_message(parts, out, self.size, to_each=True)
        self.raise_if_aborted()
        stream = torch.cuda.current_stream().cuda_stream
        self._nccl.groupStart()  # Or each send would wait for its receive.
        try:
            for peer, (part, target) in enumerate(zip(parts, out, strict=True)):
                self._group.send(part.data_ptr(), part.nbytes, self._bytes, peer, stream)
                self._group.recv(target.data_ptr(), target.nbytes, self._bytes, peer, stream)
        finally:
            self._nccl.groupEnd()

    def send(self, message: Tensor, peer: int) -> None:
        self.raise_if_aborted()
        stream = torch.cuda.current_stream().cuda_stream
        self._group.send(message.data_ptr(), message.nbytes, self._bytes, peer, stream)

    def receive(self, out: Tensor, peer: int) -> None:
        self.raise_if_aborted()
        stream = torch.cuda.current_stream().cuda_stream
        self._group.recv(out.data_ptr(), out.nbytes, self._bytes, peer, stream)

    def watched(self, timeout_s: float) -> AbstractContextManager[None]:
        return self._watchdog.watching(timeout_s)
