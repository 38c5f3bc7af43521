"""What the bodies of open requests may cost an ingress replica, in memory and in time."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Message, Receive, Scope

from seriatim.cluster.api.common.limits import Quota
from seriatim.cluster.protocol.errors import RequestError, overloaded

MAX_HELD_BYTES = 1 << 30
SMALL_BYTES = 64 << 10  # A body of this size is never refused for the sake of others.
GRACE_S = 30
_SLOWEST_BYTES_PER_S = 64 << 10


class Uploads:
    """Limits the bytes and the time of request bodies that are arriving."""

    def __init__(self, num_tenants: int) -> None:
        self._held = Quota(MAX_HELD_BYTES, num_tenants)

    @contextmanager
    def metered(self, scope: Scope, receive: Receive) -> Iterator[Receive]:
        """A body counts as it arrives, not by its stated size, and until its request has ended.

        Whoever inflates it calls the scope's `count_held_bytes` with what that added.
        """
        started = asyncio.get_running_loop().time()
        tenant = scope["tenant"]
        size = 0
        is_whole = False

        def count(num_new: int) -> None:
            nonlocal size
            size += num_new
            self._held.add(tenant, num_new)
            if size > SMALL_BYTES and num_new > 0 and not self._held.has_room(tenant, 0):
                raise overloaded(f"the bodies of open requests come to {self._held.used} bytes already")

        async def metered_receive() -> Message:
            nonlocal is_whole
            if is_whole:
                return await receive()
            try:
                async with asyncio.timeout_at(started + GRACE_S + size / _SLOWEST_BYTES_PER_S):
                    message = await receive()
            except TimeoutError:
                raise RequestError(f"the body came too slowly: {size} bytes so far", status=408) from None
            is_whole = not message.get("more_body")
            count(len(message.get("body", b"")))
            return message

        scope["count_held_bytes"] = count
        try:
            yield metered_receive
        finally:
            self._held.add(tenant, -size)
