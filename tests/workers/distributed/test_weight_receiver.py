"""The receiving end of vLLM's broadcast, over the simulated NCCL."""

import base64
import ctypes
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from torch.distributed import TCPStore

from seriatim.workers.distributed.weight_receiver import Announced, Rendezvous, WeightReceiver, read_unique_id
from tests.support import simulated_gpu, simulated_nccl

TENSORS = [Announced("a", (3, 7), "BF16"), Announced("b", (), "F32"), Announced("c", (50, 2), "F32")]
DATA = [np.random.default_rng(0).bytes(each.num_bytes) for each in TENSORS]
AT_ONCE = SimpleNamespace(enqueue=lambda work: work())


class ncclUniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def messages(buffer_bytes):
    """Packed, they are one stream in which each tensor starts at a multiple of 16 bytes."""
    if buffer_bytes is None:
        return DATA
    stream = b"".join(each.ljust(len(each) + -len(each) % 16, b"\0") for each in DATA)
    parts = [stream[start : start + buffer_bytes] for start in range(0, len(stream), buffer_bytes)]
    # No message carries the padding at its end. With 48 bytes, the first ends with tensor "a".
    return [parts[0][:42], *parts[1:]] if buffer_bytes == 48 else parts


@pytest.mark.parametrize("buffer_bytes", [None, 48, 160, 1 << 20])
def test_it_gets_every_tensor(buffer_bytes, monkeypatch):
    unique_id = simulated_nccl.get_unique_id()
    if buffer_bytes:
        rendezvous = Rendezvous(1, 2, base64.b64encode(unique_id).decode(), None, None)
    else:
        store = loopback_store()
        monkeypatch.setattr(ncclUniqueId, "__module__", "ctypes")  # Pickle has to find it somewhere.
        monkeypatch.setattr(ctypes, "ncclUniqueId", ncclUniqueId, raising=False)
        store.set("broadcast_from/0/0", pickle.dumps(ncclUniqueId.from_buffer_copy(unique_id)))
        rendezvous = Rendezvous(1, 2, None, "127.0.0.1", store.port)

    def train():
        group = simulated_nccl.NcclCommunicator(2, unique_id, 0)
        group.allReduce(0, 0, 1, None, None, AT_ONCE)
        for message in map(bytearray, messages(buffer_bytes)):
            group.broadcast(np.frombuffer(message, np.uint8).ctypes.data, 0, len(message), None, 0, AT_ONCE)

    with ThreadPoolExecutor(1) as pool, simulated_gpu.installed(cpu_kernels=True):
        sent = pool.submit(train)
        (receiver := WeightReceiver()).join(rendezvous)
        got = list(receiver.receive(TENSORS, buffer_bytes, 0))
        sent.result()
    assert [each.shape for each in got[::2]] == [each.shape for each in TENSORS]
    assert [each.tobytes() for each in got[1::2]] == DATA


def loopback_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return TCPStore(
        "127.0.0.1",
        port,
        2,
        True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )


def test_an_id_is_the_only_thing_that_it_unpickles():
    with pytest.raises(ValueError, match="getcwd, and not an NCCL id"):
        read_unique_id(pickle.dumps(os.getcwd))
