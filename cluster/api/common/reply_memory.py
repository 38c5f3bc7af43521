"""Bounds the size of one reply, and of all that an ingress replica is making at once."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from seriatim.cluster.protocol.errors import RequestError, overloaded

# What a reply is reckoned to take as JSON. It follows from the request alone, and so does a refusal.
CHOICE_BYTES = 256
TOKEN_BYTES = 8  # Its text, or its id.
LOGPROB_BYTES = 80
ASSUMED_TOKENS = 1024  # In a choice that may end wherever it likes, and has no limit of its own.
SMALL_BYTES = 1 << 20  # Such a reply never waits.
# In replies of the largest size: what those that are let in may expect to take, and may grow to.
_ADMITTED = 2
_GROWN = 3


class ReplySize(NamedTuple):
    """A reply's size, as far as its request tells it."""

    fixed_bytes: int
    bytes_per_token: int
    expected_tokens: int

    def with_tokens(self, count: int) -> int:
        return self.fixed_bytes + self.bytes_per_token * count

    @property
    def expected_bytes(self) -> int:
        return self.with_tokens(self.expected_tokens)


class _Waiter(NamedTuple):
    tenant: str
    num_bytes: int
    turn: asyncio.Event


class ReplyMemory:
    """Accounts for the memory of the replies that are being made.

    A large reply waits for room before it starts.

    Of those that wait, the tenant with the least goes next.
    """

    def __init__(self, max_reply_bytes: int) -> None:
        self._limit = max_reply_bytes
        self._held: Counter[str] = Counter()
        self._waiters: list[_Waiter] = []

    def check(self, num_bytes: int) -> None:
        if num_bytes > self._limit:
            raise RequestError(
                f"the reply would come to about {num_bytes:,} bytes, and the limit is {self._limit:,} (see "
                "--max-reply-bytes); ask for fewer choices, tokens or logprobs in one request",
                code="reply_too_large",
            )

    @asynccontextmanager
    async def reserved(self, tenant: str, num_bytes: int) -> AsyncIterator[Callable[[int], None]]:
        """It gives a function to call with the reply's size so far, which raises if that is too much."""
        waiter = _Waiter(tenant, num_bytes if num_bytes > SMALL_BYTES else 0, asyncio.Event())
        num_grown = 0

        def grow_to(size: int) -> None:
            nonlocal num_grown
            if size > SMALL_BYTES and (more := size - waiter.num_bytes - num_grown) > 0:
                self.check(size)
                num_grown += more
                self._held[tenant] += more
                if self._held.total() > _GROWN * self._limit and self._held[tenant] == max(
                    self._held.values()
                ):
                    raise overloaded("open replies have outgrown their memory (see --max-reply-bytes)")

        if waiter.num_bytes:
            self._waiters.append(waiter)
            self._let_in()
        else:
            waiter.turn.set()
        try:
            await waiter.turn.wait()
            yield grow_to
        finally:
            if waiter.turn.is_set():
                self._held[tenant] -= waiter.num_bytes + num_grown
            else:
                self._waiters.remove(waiter)
            if waiter.num_bytes or num_grown:
                self._let_in()

    def _let_in(self) -> None:
        while self._waiters:
            waiter = min(self._waiters, key=lambda each: self._held[each.tenant])
            if self._held.total() + waiter.num_bytes > _ADMITTED * self._limit:
                return
            self._waiters.remove(waiter)
            self._held[waiter.tenant] += waiter.num_bytes
            waiter.turn.set()
