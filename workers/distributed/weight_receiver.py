"""Receives a trainer's weights over NCCL, as vLLM's trainer side broadcasts them."""

import base64
import io
import math
import os
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from seriatim.workers.protocol.tensors import STORED_TYPES, Bytes, TensorData

_UNIQUE_ID_KEY = "broadcast_from/0/0"
_UNIQUE_ID_BYTES = 128
_ALIGNMENT = 16
JOIN_TIMEOUT_S = 300


@dataclass(frozen=True)
class Rendezvous:
    """How to find the trainer's NCCL group: by its id, or by the address of a store that has that."""

    rank: int
    world_size: int
    unique_id_b64: str | None
    host: str | None
    port: int | None


class Announced(NamedTuple):
    """A tensor that is about to be sent."""

    name: str
    shape: tuple[int, ...]
    stored_type: str

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * STORED_TYPES[self.stored_type][1]


class _IdUnpickler(pickle.Unpickler):
    """The trainer pickles a ctypes structure. Nothing else is let through, and nothing is imported."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_ctypes", "_unpickle"):
            return lambda kind, state: state[1]
        if name == "ncclUniqueId":
            return object
        raise ValueError(f"the trainer sent a {module}.{name}, and not an NCCL id")


def read_unique_id(pickled: bytes) -> bytes:
    if (
        not isinstance(found := _IdUnpickler(io.BytesIO(pickled)).load(), bytes)
        or len(found) != _UNIQUE_ID_BYTES
    ):
        raise ValueError("the trainer sent something other than an NCCL id")
    return found


def packed_sizes(tensors: Sequence[Announced], buffer_bytes: int) -> Iterator[int]:
    """Of each broadcast. Tensors lie end to end, each aligned, and go on from one full buffer to the next."""
    capacity = buffer_bytes - buffer_bytes % _ALIGNMENT
    used = 0
    for left in (tensor.num_bytes for tensor in tensors):
        while left:
            used += -used % _ALIGNMENT
            taken = min(left, capacity - used)
            used, left = used + taken, left - taken
            if used + -used % _ALIGNMENT == capacity:
                yield used
                used = 0
    if used:
        yield used


class WeightReceiver:
    """One rank of the trainer's group.

    It is a process of its own, so it can be killed if the trainer dies.
    """

    def __init__(self, gpu: str | None = None) -> None:
        if gpu is not None:  # An engine's, of which it takes one buffer. CUDA reads this as it starts.
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu

    def join(self, rendezvous: Rendezvous) -> None:
        import torch

        from seriatim.workers.devices.gpu import Gpu
        from seriatim.workers.distributed.nccl import import_nccl

        self._gpu = Gpu(torch.bfloat16)
        self._nccl = nccl = import_nccl()
        self._group = nccl.NcclCommunicator(
            rendezvous.world_size, self._unique_id(rendezvous), rendezvous.rank
        )
        # The trainer tries its group out with this sum.
        zero = self._gpu.upload(np.zeros(1, np.float32))
        stream = torch.cuda.current_stream().cuda_stream
        self._group.allReduce(zero.data_ptr(), zero.data_ptr(), 1, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)
        torch.cuda.synchronize()

    def _unique_id(self, rendezvous: Rendezvous) -> bytes:
        from torch._C._distributed_c10d import TCPStore

        if rendezvous.unique_id_b64:
            return base64.b64decode(rendezvous.unique_id_b64, validate=True)
        limit = timedelta(seconds=JOIN_TIMEOUT_S)
        store = TCPStore(
            str(rendezvous.host), rendezvous.port or 0, rendezvous.world_size, False, limit, use_libuv=False
        )
        return read_unique_id(store.get(_UNIQUE_ID_KEY))

    def receive(self, tensors: Sequence[Announced], buffer_bytes: int | None, source: int) -> Iterator[Any]:
        """Yields each tensor's `TensorData` without its bytes, and then those.

        With no buffer, none is packed.
        """
        sizes = (
            packed_sizes(tensors, buffer_bytes)
            if buffer_bytes
            else filter(None, (each.num_bytes for each in tensors))
        )
        messages = (self._broadcast(size, source) for size in sizes)
        rest = np.empty(0, np.uint8)
        for tensor in tensors:
            data = np.empty(tensor.num_bytes, np.uint8)
            filled = 0
            while filled < len(data):
                rest = rest if len(rest) else next(messages)
                taken = min(len(rest), len(data) - filled)
                data[filled : filled + taken] = rest[:taken]
                filled += taken
                rest = rest[taken + -taken % _ALIGNMENT :]
            described = TensorData.of(tensor.shape, tensor.stored_type, data)
            yield TensorData(described.shape, described.stored_type, described.digest, None)
            yield data

    def _broadcast(self, size: int, source: int) -> Bytes:
        import torch

        buffer = torch.empty(size, dtype=torch.uint8, device=self._gpu.kernels.device)
        stream = torch.cuda.current_stream().cuda_stream
        self._group.broadcast(
            buffer.data_ptr(), buffer.data_ptr(), size, self._nccl.NCCL_UINT8, source, stream
        )
        message = self._gpu.download(buffer)()[0]
        self._group.check_async_error()
        return message
