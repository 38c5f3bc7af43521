"""The ids of a stream's events, from which any replica can resume it with nothing stored.

A resumed request is computed again, and the events that the client has are left out. Each choice's events are
the same every time, but their interleaving is not, so an id counts them by choice. It reads
`HEAD.CACHED.COUNTS`:

- HEAD, in base64: the format's version, the `Origin`, and digests of the request and of the fingerprint
- CACHED: the `cached_tokens` so far, which a replay would find to be more
- COUNTS: each choice's number of events, `x` for one that has ended, and `COUNT*TIMES` for a run of equals
"""

import base64
import hashlib
import re
import struct
from itertools import groupby
from typing import Any, NamedTuple

from seriatim.cluster.api.inputs.context import NONCE_BYTES, Origin, RequestContext, ResumePoint
from seriatim.cluster.api.inputs.fields import MAX_CHOICES
from seriatim.cluster.protocol.errors import RequestError

HEADER = "Last-Event-ID"
VERSION = 1
_DIGEST_BYTES = 6
_HEAD = struct.Struct(f"!B{NONCE_BYTES}sI{_DIGEST_BYTES}s{_DIGEST_BYTES}s")
_ID = re.compile(r"([\w-]{44})\.(\d{1,10})((?:\.(?:x|\d{1,10})(?:\*\d\d?)?){1,2000})", re.ASCII)
_GROUP = 64  # An event rewrites the counts of only so many choices.


class Event(NamedTuple):
    """One event of a stream. An error has no id, so a client can resume from before it."""

    id: str | None
    data: dict[str, Any] | bytes  # Bytes are JSON that is written already.


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]


def cannot_resume(problem: str, code: str, status: int = 409) -> RequestError:
    advice = "Leave the header out to start the reply again"
    return RequestError(f"{HEADER}: {problem}. {advice}", HEADER, status, code)


def read_event_id(text: str) -> ResumePoint:
    if found := _ID.fullmatch(text):
        version, nonce, created, request, fingerprint = _HEAD.unpack(base64.urlsafe_b64decode(found[1]))
        counts: list[int | None] = []
        for run in found[3].split(".")[1:]:
            count, _, times = run.partition("*")
            counts += [None if count == "x" else int(count)] * int(times or 1)
        if version == VERSION and 0 < len(counts) <= MAX_CHOICES + 1:
            return ResumePoint(Origin(nonce, created), request, fingerprint, int(found[2]), tuple(counts))
    raise cannot_resume("is not the id of an event from this server", "invalid_value", 400)


def context_for(tenant: str, last_event_id: str | None) -> RequestContext:
    if not (text := (last_event_id or "").strip()):
        return RequestContext(tenant)
    point = read_event_id(text)
    return RequestContext(tenant, point.origin, point)


class StreamCursor:
    """Follows a stream: it gives each new event its id, and tells which events a resuming client has."""

    def __init__(self, context: RequestContext, request_digest: bytes, num_choices: int) -> None:
        resumed = context.resumed
        if resumed and (resumed.request_digest, len(resumed.counts)) != (request_digest, num_choices):
            raise cannot_resume("is from a stream of another request, or of another key", "request_changed")
        self._origin = context.origin
        self._request_digest = request_digest
        self.num_cached_tokens = resumed.num_cached_tokens if resumed else 0
        self._sent: list[int | None] = list(resumed.counts) if resumed else [0] * num_choices
        self._made = [0] * num_choices
        self._groups = [
            _written(self._sent[start : start + _GROUP]) for start in range(0, num_choices, _GROUP)
        ]
        self._choice = 0
        self._turn_to(0)
        self._head = ""
        self._fingerprint: str | None = None

    def begin(self, fingerprint: str) -> None:
        if fingerprint == self._fingerprint:
            return
        self._fingerprint = fingerprint
        origin = self._origin
        digests = self._request_digest, digest_of(fingerprint.encode())
        self._head = base64.urlsafe_b64encode(
            _HEAD.pack(VERSION, origin.nonce, origin.created, *digests)
        ).decode()

    def advance(self, choice: int, is_last: bool = False, num_cached_tokens: int = 0) -> str | None:
        """The id of the choice's next event, or None if the client has that event."""
        self._made[choice] += 1
        sent = self._sent[choice]
        if sent is None or self._made[choice] <= sent:
            return None
        if not sent:
            self.num_cached_tokens += num_cached_tokens
        self._sent[choice] = None if is_last else self._made[choice]
        if choice != self._choice:
            self._turn_to(choice)
        count = "x" if is_last else self._made[choice]
        return f"{self._head}.{self.num_cached_tokens}{self._before}.{count}{self._after}"

    def _turn_to(self, choice: int) -> None:
        """Write the counts round this choice's, which stand for as long as the events are its own."""
        last = self._choice // _GROUP
        self._groups[last] = _written(self._sent[last * _GROUP : (last + 1) * _GROUP])
        group = choice // _GROUP
        self._choice = choice
        self._before = "".join(self._groups[:group]) + _written(self._sent[group * _GROUP : choice])
        self._after = _written(self._sent[choice + 1 : (group + 1) * _GROUP]) + "".join(
            self._groups[group + 1 :]
        )


def _written(counts: list[int | None]) -> str:
    text = ""
    for count, run in groupby(counts):
        times = len(list(run))
        text += (".x" if count is None else f".{count}") + (f"*{times}" if times > 1 else "")
    return text
