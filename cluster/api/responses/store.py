"""Stored responses, in memory, under a limit on their size and their age.

A response opens only for the tenant that made it, or for the empty one, which Ray's token guards.
Its methods return a RequestError and do not raise it, since Serve would log that as a failure.
"""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from seriatim.cluster.api.responses.log import Json, ResponseLog
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.protocol.json_text import dumps

# A background response fails if its ingress has not been heard from for this long.
LEASE_S = 15.0
_POLL_S = 1.0  # Short enough for a reader whose replica is stopping to be told so.
_MOST_EVENTS_AT_ONCE = 1024
_ENTRY_BYTES = 1024
_EVENT_BYTES = 48  # What Python adds to the JSON.


def _written(events: list[Json]) -> list[bytes]:
    # Copied, because orjson leaves a kilobyte or more of room behind even a short text.
    return [bytes(memoryview(dumps(event))) for event in events]


def _size_of(events: list[bytes]) -> int:
    return sum(map(len, events)) + _EVENT_BYTES * len(events)


@dataclass
class _Entry:
    tenant: str
    history: bytes  # The conversation's items before the output, as JSON.
    since: float  # When it ended, or while it runs, when its ingress was last heard from.
    response: bytes = b""  # Once it has ended.
    log: ResponseLog | None = None  # Until then.
    events: list[bytes] = field(default_factory=list)  # Only a background response keeps them.
    size: int = 0
    news: asyncio.Event = field(default_factory=asyncio.Event)


class Store:
    """The stored responses of every API key."""

    def __init__(self, max_bytes: int, max_age_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_bytes = max_bytes
        self._max_age_s = max_age_s
        self._clock = clock
        # Both oldest first. Only responses that have ended are evicted.
        self._running: OrderedDict[str, _Entry] = OrderedDict()
        self._ended: OrderedDict[str, _Entry] = OrderedDict()
        self._running_bytes = 0
        self._ended_bytes: Counter[str] = Counter()  # By tenant.

    async def put(self, tenant: str, response_id: str, response: bytes, history: bytes) -> bool:
        """Keep a response that has ended, unless there is no room even for it alone."""
        size = _ENTRY_BYTES + len(response) + len(history)
        if self._running_bytes + size > self._max_bytes:
            return False
        if response_id in self._ended:  # Its stream was resumed.
            self._forget(response_id)
        self._ended[response_id] = _Entry(tenant, history, self._clock(), response, size=size)
        self._ended_bytes[tenant] += size
        self.tidy()
        return True

    async def open(self, tenant: str, events: list[Json], history: bytes) -> RequestError | None:
        """Start a background response from its first events."""
        self.tidy()
        size = _ENTRY_BYTES + len(history)
        if not self._may_run(size + _size_of(_written(events))):
            problem = (
                "running background responses fill the store; try later, or raise --response-store-bytes"
            )
            return RequestError(problem, "background", 429)
        log = ResponseLog(events[0]["response"])
        self._running[log.id] = _Entry(tenant, history, self._clock(), log=log, size=size)
        self._running_bytes += size
        await self.append(tenant, log.id, events)
        return None

    async def append(self, tenant: str, response_id: str, events: list[Json]) -> bool:
        """Add the next events, if any, and renew the lease. Says whether more are wanted."""
        self.tidy()
        if (entry := self._running.get(response_id)) is None or (log := entry.log) is None:
            return False
        entry.since = self._clock()
        self._running.move_to_end(response_id)
        if self._may_run(_size_of(written := _written(events))):
            for event in events:
                log.apply(event)
        else:
            written = _written([log.fail("the response store is full; raise --response-store-bytes")])
        self._record(entry, log, written)
        return not log.has_ended

    async def get(self, tenant: str, response_id: str) -> bytes | RequestError:
        if isinstance(entry := self._find(tenant, response_id), RequestError):
            return entry
        return dumps(entry.log.snapshot()) if entry.log else entry.response

    async def history(self, tenant: str, response_id: str) -> bytes | RequestError:
        entry = self._find(tenant, response_id)
        return entry if isinstance(entry, RequestError) else entry.history

    async def conversation(self, tenant: str, response_id: str) -> tuple[bytes, bytes] | RequestError:
        """The items before a response, and the response."""
        if isinstance(entry := self._find(tenant, response_id, "previous_response_id"), RequestError):
            return entry
        if entry.log:
            return bad_field("previous_response_id", "names a response that has not ended yet")
        return entry.history, entry.response

    async def read(
        self, tenant: str, response_id: str, first: int
    ) -> tuple[list[bytes], bool] | RequestError:
        """The events from number `first`, after a short wait if there are none, and whether that is all."""
        if isinstance(entry := self._find(tenant, response_id), RequestError):
            return entry
        if not entry.events:
            return bad_field("stream", "only a background response can be streamed again")
        if entry.log and first >= len(entry.events):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(entry.news.wait(), _POLL_S)
        beyond = first + _MOST_EVENTS_AT_ONCE
        return entry.events[first:beyond], entry.log is None and beyond >= len(entry.events)

    async def cancel(self, tenant: str, response_id: str) -> bytes | RequestError:
        """One that has ended is left as it is."""
        if isinstance(entry := self._find(tenant, response_id), RequestError):
            return entry
        if not entry.events:
            return RequestError("only a background response can be cancelled", "response_id")
        if entry.log:
            self._record(entry, entry.log, _written([entry.log.cancel()]))
        return entry.response

    async def delete(self, tenant: str, response_id: str) -> RequestError | None:
        if isinstance(entry := self._find(tenant, response_id), RequestError):
            return entry
        if entry.log:
            self._record(entry, entry.log, _written([entry.log.cancel()]))
        self._forget(response_id)
        return None

    def _find(self, tenant: str, response_id: str, param: str = "response_id") -> _Entry | RequestError:
        self.tidy()
        entry = self._running.get(response_id) or self._ended.get(response_id)
        if entry and tenant in ("", entry.tenant):
            return entry
        problem = (
            f"the response {response_id[:100]!r} was never stored, was deleted, or has expired. "
            f"Responses are kept for {self._max_age_s:g} s, within {self._max_bytes} bytes"
        )
        return RequestError(problem, param, 404, "response_not_found")

    def _may_run(self, more_bytes: int) -> bool:
        """Half is kept back, since a response is copied when it ends."""
        return self._running_bytes + more_bytes <= self._max_bytes // 2

    def _record(self, entry: _Entry, log: ResponseLog, events: list[bytes]) -> None:
        """Keep events that the log has taken, and wake the readers."""
        entry.events += events
        size = _size_of(events)
        entry.size = entry.size + size
        self._running_bytes = self._running_bytes + size
        if log.has_ended:
            self._running_bytes -= self._running.pop(log.id).size
            entry.response = dumps(log.snapshot())
            entry.log = None
            entry.since = self._clock()
            entry.size += len(entry.response)
            self._ended[log.id] = entry
            self._ended_bytes[entry.tenant] += entry.size
        if events:
            entry.news.set()
            entry.news = asyncio.Event()

    def tidy(self) -> None:
        now = self._clock()
        while (
            (entry := next(iter(self._running.values()), None)) and entry.log and now - entry.since > LEASE_S
        ):
            self._record(
                entry, entry.log, _written([entry.log.fail("the ingress replica that ran it was lost")])
            )
        while self._ended and now - next(iter(self._ended.values())).since > self._max_age_s:
            self._forget(next(iter(self._ended)))
        while self._ended and self._running_bytes + self._ended_bytes.total() > self._max_bytes:
            ((largest, _),) = self._ended_bytes.most_common(1)
            self._forget(next(key for key, entry in self._ended.items() if entry.tenant == largest))

    def _forget(self, response_id: str) -> None:
        entry = self._ended.pop(response_id)
        self._ended_bytes[entry.tenant] -= entry.size
