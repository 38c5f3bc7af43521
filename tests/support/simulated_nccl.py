"""A stand-in for cupy.cuda.nccl: raw addresses in, work on the simulated stream, and Unix sockets between."""

import ctypes
import os
import secrets
import threading
import time
from multiprocessing.connection import Client, Listener

NCCL_UINT8, NCCL_FLOAT32, NCCL_SUM = 1, 7, 0
_ID_BYTES = 128
_open = threading.local()


def get_version():
    return 22800


def get_unique_id():
    return f"\0seriatim-test-{os.getpid()}-{secrets.token_hex(8)}".encode().ljust(_ID_BYTES)


def groupStart():
    _open.sends = {}
    _open.receives = {}


def groupEnd():
    """Only a group in which each rank sends to and receives from every rank."""
    sends = vars(_open).pop("sends")
    receives = vars(_open).pop("receives")
    group, stream = sends[0][2:]

    def exchange():
        own = b"".join(ctypes.string_at(*sends[peer][:2]) for peer in range(len(sends)))
        whole = group.gathered(own)
        for peer, (target, count) in receives.items():
            ctypes.memmove(target, whole[peer * len(own) + group.rank * count :], count)

    stream.enqueue(exchange)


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
        self.rank = rank
        self._aborted = False
        if rank:
            self._peers = [_connect(unique_id.decode().rstrip())]
            self._peers[0].send(rank)
        else:
            with Listener(unique_id.decode().rstrip(), backlog=size) as listener:
                self._peers = sorted(
                    (listener.accept() for _ in range(size - 1)), key=lambda peer: peer.recv()
                )

    def allGather(self, source, target, count, dtype, stream):
        assert dtype == NCCL_UINT8
        stream.enqueue(lambda: self._exchange(source, target, count))

    def send(self, source, count, dtype, peer, stream):
        if hasattr(_open, "sends"):
            _open.sends[peer] = source, count, self, stream
        else:
            stream.enqueue(lambda: self._link(peer).send_bytes(ctypes.string_at(source, count)))

    def recv(self, target, count, dtype, peer, stream):
        def receive():
            message = self._receive(self._link(peer))
            assert len(message) == count, "the two ends differ in a message's size"
            ctypes.memmove(target, message, count)

        if hasattr(_open, "receives"):
            _open.receives[peer] = target, count
        else:
            stream.enqueue(receive)

    def broadcast(self, source, target, count, dtype, root, stream):
        """Only between two ranks."""
        if self.rank == root:
            self.send(source, count, dtype, 1 - root, stream)
        else:
            self.recv(target, count, dtype, root, stream)

    def allReduce(self, source, target, count, dtype, operation, stream):
        """Only of zeros."""
        stream.enqueue(lambda: self.gathered(b"0"))

    def _link(self, peer):
        assert 0 in (self.rank, peer)
        return self._peers[max(0, peer - 1)]

    def _exchange(self, source, target, count):
        whole = self.gathered(ctypes.string_at(source, count))
        ctypes.memmove(target, whole, len(whole))

    def gathered(self, own):
        if self.rank:
            self._peers[0].send_bytes(own)
            whole = self._receive(self._peers[0])
        else:
            whole = own + b"".join(map(self._receive, self._peers))
            for peer in self._peers:
                peer.send_bytes(whole)
        return whole

    def _receive(self, peer):
        while not self._aborted:
            if peer.poll(0.05):
                return peer.recv_bytes()
        return b""

    def check_async_error(self):
        pass

    def abort(self):
        self._aborted = True
