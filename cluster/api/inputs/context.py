"""What a request has beside its body: who sent it, when, and what was drawn for it."""

import datetime
import hashlib
import secrets
import time
from dataclasses import dataclass, field

from seriatim.cluster.api.inputs.fields import MAX_CHOICES

NONCE_BYTES = 16


@dataclass(frozen=True)
class Origin:
    """A reply's random nonce and its time.

    Everything in a reply that its request does not decide follows from this, so a replay can repeat it.
    """

    nonce: bytes = field(default_factory=lambda: secrets.token_bytes(NONCE_BYTES))
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def hex_id(self) -> str:
        """64 digits, of which a reply's id takes the first."""
        return hashlib.sha256(b"id" + self.nonce).hexdigest()

    @property
    def seed(self) -> int:
        """It stays below 2^53, so that it survives a JSON parser that has only doubles."""
        return int.from_bytes(hashlib.sha256(b"seed" + self.nonce).digest()) % (2**53 - MAX_CHOICES)

    @property
    def date(self) -> datetime.date:
        return datetime.datetime.fromtimestamp(self.created, datetime.UTC).date()


@dataclass(frozen=True)
class ResumePoint:
    """What a Last-Event-ID says: which reply the client was reading, and how much of it the client has."""

    origin: Origin
    request_digest: bytes
    fingerprint_digest: bytes
    num_cached_tokens: int
    counts: tuple[int | None, ...]  # The events of each choice, or None for all of them.


@dataclass(frozen=True)
class RequestContext:
    """Who sent a request, and whether it resumes a stream.

    `tenant` stands for the API key. It is empty for a handle's call, and on a server that has no key.
    """

    tenant: str = ""
    origin: Origin = field(default_factory=Origin)
    resumed: ResumePoint | None = None
    arrived: float = 0.0  # On the event loop's clock.
    is_direct: bool = False  # It came by the proxy's direct route, where a message costs little.

    def image_salt(self, cache_salt: str | None) -> str | None:
        """So that one tenant's image is never found in the cache for another."""
        return ascii((self.tenant, cache_salt)) if self.tenant else cache_salt
