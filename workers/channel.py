"""Channels: pickled messages between two processes of one node, over a Unix socket.

A message costs a tenth of what a Ray call does. Sockets have abstract names, so none is left on disk and none
can be reached from another node. Each end checks that the other runs as the same user before it reads.
"""

import asyncio
import os
import pickle
import secrets
import socket
import struct
from collections.abc import Iterator
from typing import Any, cast

_HEAD_BYTES = 8  # A message begins with its length.
_CREDENTIALS = "=iII"  # The peer's process, user and group.


def new_address() -> str:
    return f"\0seriatim-{secrets.token_hex(16)}"


def is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize(_CREDENTIALS))
    return bool(struct.unpack(_CREDENTIALS, credentials)[1] == os.geteuid())


def listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    return listener


def connect(address: str) -> socket.socket | None:
    """None unless a process of this user listens there now, on this node."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    if connection.connect_ex(address) == 0 and is_own_user(connection):
        return connection
    connection.close()
    return None


def _framed(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEAD_BYTES) + data


class BlockingEnd:
    """The end of a channel in a thread that does nothing else. Making it waits for the other end."""

    def __init__(self, listener: socket.socket) -> None:
        with listener:
            while not is_own_user(connection := listener.accept()[0]):
                connection.close()
        self._connection = connection
        self._reader = connection.makefile("rb")

    def __iter__(self) -> Iterator[Any]:
        while len(head := self._reader.read(_HEAD_BYTES)) == _HEAD_BYTES:
            yield pickle.loads(self._reader.read(int.from_bytes(head)))

    def send(self, message: Any) -> None:
        self._connection.sendall(_framed(message))

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


class End(asyncio.Protocol):
    """The end of a channel on an event loop. What is sent in one turn of the loop goes in one write.

    Give it a socket from `connect`, or none if it is a server's protocol. A subclass takes the messages.
    """

    def __init__(self, connection: socket.socket | None = None) -> None:
        self.is_closed = False
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._incoming = bytearray()
        self._outgoing: list[bytes] = []
        self._has_room = asyncio.Event()
        self._has_room.set()
        if connection is not None:
            opening = self._loop.create_unix_connection(lambda: self, sock=connection)
            self._opening = self._loop.create_task(opening)

    def on_message(self, message: Any) -> None:
        raise NotImplementedError

    def on_close(self) -> None:
        raise NotImplementedError

    def send(self, message: Any) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(_framed(message))

    async def wait_for_room(self) -> None:
        """Wait while the other end is behind in its reading."""
        await self._has_room.wait()

    async def wait_until_sent(self) -> None:
        self._flush()
        while self._transport and not self.is_closed and self._transport.get_write_buffer_size():  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _flush(self) -> None:
        if self._transport and self._outgoing:
            if not self._transport.is_closing():
                self._transport.write(b"".join(self._outgoing))
            self._outgoing.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if is_own_user(transport.get_extra_info("socket")):
            self._flush()
        else:
            self.is_closed = True
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        incoming = self._incoming
        incoming += data
        while len(incoming) >= _HEAD_BYTES and not self.is_closed:
            end = _HEAD_BYTES + int.from_bytes(incoming[:_HEAD_BYTES])
            if len(incoming) < end:
                return
            message = pickle.loads(incoming[_HEAD_BYTES:end])
            del incoming[:end]
            self.on_message(message)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closed = True
        self._has_room.set()
        self.on_close()

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()
