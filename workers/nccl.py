"""NCCL through cupy, on torch's current stream, so that collectives are captured with the kernels."""

import os
from contextlib import AbstractContextManager
from typing import Any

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


class Nccl(Communicator):
    """Each rank's current GPU must be its own. `store` reaches every rank, and `host` is this node."""

    can_be_captured = True

    def __init__(self, rank: int, size: int, store: Any, host: str) -> None:
        self.rank, self.size = rank, size
        if host.startswith("127."):  # NCCL would listen on the first outward interface.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        nccl = import_nccl()
        if rank == 0:
            store.set("nccl", nccl.get_unique_id())
        self._bytes = nccl.NCCL_UINT8
        self._group = nccl.NcclCommunicator(size, bytes(store.get("nccl")), rank)
        self._watchdog = Watchdog(self._group.check_async_error, self._group.abort)

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        check_message(own, out, self.size)
        stream = torch.cuda.current_stream().cuda_stream
        self._group.allGather(own.data_ptr(), out.data_ptr(), own.nbytes, self._bytes, stream)

    def watched(self, timeout_s: float) -> AbstractContextManager[None]:
        return self._watchdog.watching(timeout_s)
