"""The unit in which tokens travel."""

from functools import lru_cache
from typing import Any, NamedTuple

from seriatim.cluster.protocol.state import FIRST_VERSION, Version
from seriatim.workers.protocol.scheduler_output import TokenRecord, pack_records, unpack_records

AttemptId = tuple[str, int]  # A request's id, and the number of one of its attempts.


class Waits(NamedTuple):
    """What a choice's first record took, on its engine's clock."""

    queue_s: float
    prefill_s: float


class Chunk(NamedTuple):
    """Consecutive records of one choice. The finish rides on the choice's last record."""

    request_id: str
    attempt: int
    choice: int
    start: int  # The sequence number: how many of the choice's records come before these.
    records: tuple[TokenRecord, ...]
    num_cached_tokens: int = 0  # How much of the prompt came from the prefix cache.
    fingerprint: str = ""  # Of the engine that computed them.
    waits: Waits | None = None  # On an attempt's first chunk of the choice.
    version: Version = FIRST_VERSION  # Of the weights.

    @property
    def attempt_id(self) -> AttemptId:
        return self.request_id, self.attempt


class Chunks(list[Chunk]):
    """A list that crosses processes as plain values, as a plan's result does."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (
            [(chunk[:4], pack_records(chunk.records), chunk[5:-1], chunk.version[:]) for chunk in self],
        )


_version = lru_cache(16)(Version)


def _unpack(packed: list[Any]) -> Chunks:
    return Chunks(
        [
            tuple.__new__(Chunk, (*head, unpack_records(records), *tail, _version(*version)))
            for head, records, tail, version in packed
        ]
    )
