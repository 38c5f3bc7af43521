"""Merging chunks, in whatever order and grouping they come, into one gapless log per choice."""

import marshal
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from seriatim.cluster.protocol.chunk import AttemptId, Chunk
from seriatim.cluster.protocol.state import Version
from seriatim.workers.protocol.scheduler_output import TokenRecord


class IntegrityError(Exception):
    """Two chunks disagree, so the stream cannot be trusted."""


def _digest(record: TokenRecord) -> int:
    """Its bytes tell apart what == does not: the two zeros."""
    return hash(marshal.dumps(record[:], 2))


def check_repeat(position: int, known: TokenRecord | int, record: TokenRecord) -> None:
    """`known` is the record that came first, or its digest."""
    if (known if isinstance(known, int) else _digest(known)) != _digest(record):
        raise IntegrityError(f"record {position} came twice with different contents")


@dataclass
class _Log:
    """One choice's records. Of those that are released it keeps only digests, to check a repeat against."""

    first: int  # The position at which this attempt starts.
    released: "array[int]" = field(default_factory=lambda: array("q"))
    early: dict[int, TokenRecord] = field(default_factory=dict)  # Past a gap.
    origins: dict[int, tuple[str, Version]] = field(default_factory=dict)  # Of each of those.
    is_finished: bool = False

    @property
    def end(self) -> int:
        return self.first + len(self.released)

    def is_continued_by(self, chunk: Chunk) -> bool:
        """The usual case, in which there is nothing to merge and nothing to refuse."""
        if self.early or self.is_finished or chunk.start != self.end or not chunk.records:
            return False
        return not any(record.is_last for record in chunk.records[:-1])

    def extend(self, records: Sequence[TokenRecord]) -> None:
        self.released.extend(map(_digest, records))
        self.is_finished = records[-1].is_last

    def add(self, position: int, record: TokenRecord, origin: tuple[str, Version]) -> None:
        if position < self.first:
            raise IntegrityError(f"record {position} came, and the attempt starts at {self.first}")
        if position < self.end:
            check_repeat(position, self.released[position - self.first], record)
        else:
            check_repeat(position, self.early.setdefault(position, record), record)
            self.origins.setdefault(position, origin)

    def release(self) -> tuple[TokenRecord, ...]:
        """Those that follow on, as far as the same weights made them."""
        ready = []
        origin = self.origins.get(self.end)
        while self.end in self.early and self.origins.get(self.end) == origin:
            self.origins.pop(self.end, None)
            if self.is_finished:
                raise IntegrityError(f"record {self.end} came after the finish")
            ready.append(self.early.pop(self.end))
            self.extend(ready[-1:])
        return tuple(ready)


class ReorderBuffer:
    """Holds each open attempt's chunks until the gap before them is filled."""

    def __init__(self) -> None:
        self._logs: dict[AttemptId, dict[int, _Log]] = {}
        self.num_reordered = self.num_repeated = 0

    def __len__(self) -> int:
        return len(self._logs)

    def open(self, attempt: AttemptId, starts: Mapping[int, int]) -> None:
        """`starts` has each wanted choice's first position."""
        self._logs[attempt] = {choice: _Log(start) for choice, start in starts.items()}

    def close(self, attempt: AttemptId) -> None:
        self._logs.pop(attempt, None)

    def close_choice(self, attempt: AttemptId, choice: int) -> None:
        self._logs.get(attempt, {}).pop(choice, None)

    def wants(self, chunk: Chunk) -> bool:
        return chunk.choice in self._logs.get(chunk.attempt_id, ())

    def put(self, chunk: Chunk) -> Chunk | None:
        """The records that this chunk makes ready, which may be none, or more than its own."""
        if not self.wants(chunk):
            return None
        log = self._logs[chunk.attempt_id][chunk.choice]
        if log.is_continued_by(chunk):
            log.extend(chunk.records)
            return chunk
        num_known = len(log.early)
        for position, record in enumerate(chunk.records, chunk.start):
            log.add(position, record, (chunk.fingerprint, chunk.version))
        self.num_repeated += len(log.early) - num_known < len(chunk.records)
        self.num_reordered += chunk.start > log.end and len(log.early) > num_known
        return self.more_of(chunk)

    def more_of(self, chunk: Chunk) -> Chunk | None:
        """Call it after a chunk was released. More of its choice is ready only if other weights made that."""
        log = self._logs[chunk.attempt_id][chunk.choice]
        if log.end not in log.early:
            return None
        start = log.end
        fingerprint, version = log.origins.get(start, (chunk.fingerprint, chunk.version))
        return chunk._replace(start=start, records=log.release(), fingerprint=fingerprint, version=version)
