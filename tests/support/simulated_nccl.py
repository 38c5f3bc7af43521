"""A stand-in for cupy.cuda.nccl: raw addresses in, work on the simulated stream, and Unix sockets between."""

import ctypes
import os
import secrets
import time
from multiprocessing.connection import Client, Listener

NCCL_UINT8 = 1


def get_version():
    return 22800


def get_unique_id():
    return f"\0seriatim-test-{os.getpid()}-{secrets.token_hex(8)}".encode()


def _connect(address):
    for _ in range(6000):
        try:
            return Client(address)
        except ConnectionRefusedError:
            time.sleep(0.01)
    raise TimeoutError("rank 0 never listened")


class NcclCommunicator:
    """Everything passes through rank 0. As with NCCL, a missing rank is waited for until an abort."""

    def __init__(self, size, unique_id, rank):
        self._rank, self._aborted = rank, False
        if rank:
            self._peers = [_connect(unique_id.decode())]
            self._peers[0].send(rank)
        else:
            with Listener(unique_id.decode(), backlog=size) as listener:
                self._peers = sorted(
                    (listener.accept() for _ in range(size - 1)), key=lambda peer: peer.recv()
                )

    def allGather(self, source, target, count, dtype, stream):
        assert dtype == NCCL_UINT8
        stream.enqueue(lambda: self._exchange(source, target, count))

    def _exchange(self, source, target, count):
        own = ctypes.string_at(source, count)
        if self._rank:
            self._peers[0].send_bytes(own)
            whole = self._receive(self._peers[0])
        else:
            whole = own + b"".join(map(self._receive, self._peers))
            for peer in self._peers:
                peer.send_bytes(whole)
        ctypes.memmove(target, whole, len(whole))

    def _receive(self, peer):
        while not self._aborted:
            if peer.poll(0.05):
                return peer.recv_bytes()
        return b""

    def check_async_error(self):
        pass

    def abort(self):
        self._aborted = True
