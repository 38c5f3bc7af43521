"""What the bodies of open requests may cost an ingress replica, in memory and in time."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Message, Receive

from seriatim.cluster.errors import RequestError, overloaded

MAX_HELD_BYTES = 1 << 30
SMALL_BYTES = 64 << 10  # A body of this size is never refused for the sake of others.
GRACE_S = 30
_SLOWEST_BYTES_PER_S = 64 << 10


class Uploads:
    def __init__(self) -> None:
        self._num_held = 0

    @contextmanager
    def metered(self, receive: Receive) -> Iterator[Receive]:
        """A body counts as it arrives, not by its stated size, and until its request has ended."""
        started, size, is_whole = asyncio.get_running_loop().time(), 0, False

        async def metered_receive() -> Message:
            nonlocal size, is_whole
            if is_whole:
                return await receive()
            try:
                async with asyncio.timeout_at(started + GRACE_S + size / _SLOWEST_BYTES_PER_S):
                    message = await receive()
            except TimeoutError:
                raise RequestError(f"the body came too slowly: {size} bytes so far", status=408) from None
            size += (num_new := len(message.get("body", b"")))
            self._num_held += num_new
            is_whole = not message.get("more_body")
            if size > SMALL_BYTES and self._num_held > MAX_HELD_BYTES:
                raise overloaded(f"the bodies of open requests come to {MAX_HELD_BYTES} bytes already")
            return message

        try:
            yield metered_receive
        finally:
            self._num_held -= size
