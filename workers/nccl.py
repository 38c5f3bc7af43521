"""NCCL through cupy, on torch's current stream, so that collectives are captured with the kernels."""

import os
import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import psutil
import torch
from torch import Tensor

from seriatim.workers.collectives import Communicator, check_message
from seriatim.workers.errors import StartupError
from seriatim.workers.watchdog import Watchdog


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


def _join(nccl: Any, rank: int, size: int, unique_id: bytes, timeout_s: float) -> Any:
    """On a thread that can be left behind, since NCCL waits for ever and has nothing to abort yet."""
    joined: Future[Any] = Future()
    gpu = torch.cuda.current_device()

    def join() -> None:
        try:
            torch.cuda.set_device(gpu)
            joined.set_result(nccl.NcclCommunicator(size, unique_id, rank))
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=join, name="nccl-join", daemon=True).start()
    try:
        return joined.result(timeout_s)
    except (TimeoutError, RuntimeError) as error:
        raise StartupError(
            f"NCCL could not join {size} ranks ({str(error) or f'no answer in {timeout_s:g} s'}). Check that "
            "NCCL_SOCKET_IFNAME names an interface that reaches every node; NCCL_DEBUG=INFO says more"
        ) from None


class Nccl(Communicator):
    """Each rank's current GPU must be its own. `store` reaches every rank, and `host` is this node."""

    can_be_captured = True

    def __init__(self, rank: int, size: int, store: Any, host: str, timeout_s: float) -> None:
        self.rank, self.size = rank, size
        if interface := interface_of(host):  # NCCL would listen on the first outward one.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        nccl = import_nccl()
        if rank == 0:
            store.set("nccl", nccl.get_unique_id())
        self._nccl, self._bytes = nccl, nccl.NCCL_UINT8
        self._group = _join(nccl, rank, size, bytes(store.get("nccl")), timeout_s)
        self._watchdog = Watchdog(self._group.check_async_error, self._group.abort)

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        check_message(own, out, self.size)
        self._watchdog.raise_if_aborted()  # An abort frees the communicator.
        stream = torch.cuda.current_stream().cuda_stream
        self._group.allGather(own.data_ptr(), out.data_ptr(), own.nbytes, self._bytes, stream)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        check_message(parts, out, self.size, to_each=True)
        self._watchdog.raise_if_aborted()
        stream = torch.cuda.current_stream().cuda_stream
        self._nccl.groupStart()  # Or each send would wait for its receive.
        try:
            for peer, (part, target) in enumerate(zip(parts, out, strict=True)):
                self._group.send(part.data_ptr(), part.nbytes, self._bytes, peer, stream)
                self._group.recv(target.data_ptr(), target.nbytes, self._bytes, peer, stream)
        finally:
            self._nccl.groupEnd()

    def watched(self, timeout_s: float) -> AbstractContextManager[None]:
        return self._watchdog.watching(timeout_s)
