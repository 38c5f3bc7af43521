"""Keeps a stream's connection in use while it has no event to send, so that no proxy takes it for dead."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

KEEP_ALIVE_S = 15.0  # Proxies commonly allow 30 s or 60 s of silence.
COMMENT = b": keep-alive\n"


class StreamWriter:
    """Writes a stream's status and then its body, with a comment after each long silence.

    Close it however the stream ends.
    """

    def __init__(
        self,
        begin: Callable[[], Awaitable[None]],
        write: Callable[[Iterable[bytes]], Awaitable[None]],
        has_ids: bool,
    ) -> None:
        self.has_begun = False
        self._begin = begin
        self._write = write
        # Once it has seen an id, OpenAI's client takes any blank line for an event, and fails on its data.
        self._comment = COMMENT if has_ids else COMMENT + b"\n"
        self._turn = asyncio.Lock()
        self._now = asyncio.get_running_loop().time
        self._last_write = self._now()
        self._commenting = asyncio.create_task(self._comment_when_silent())

    async def write(self, pieces: Iterable[bytes] | None) -> None:
        """With None, only the status, if that has not gone yet."""
        async with self._turn:
            if not self.has_begun:
                self.has_begun = True
                await self._begin()
            if pieces is not None:
                await self._write(pieces)
                self._last_write = self._now()

    async def stop_comments(self) -> None:
        """It waits for one that is being written."""
        async with self._turn:
            self.close()

    def close(self) -> None:
        self._commenting.cancel()

    async def _comment_when_silent(self) -> None:
        with suppress(OSError):  # The client has gone, which the stream itself is told too.
            while True:
                if (left := self._last_write + KEEP_ALIVE_S - self._now()) > 0:
                    await asyncio.sleep(left)
                else:
                    await self.write([self._comment])
