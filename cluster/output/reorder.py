"""Merging chunks, in whatever order and grouping they come, into one gapless log per choice."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from seriatim.cluster.output.chunk import AttemptId, Chunk
from seriatim.workers.plan import TokenRecord


class IntegrityError(Exception):
    """Two chunks disagree, so the stream cannot be trusted."""


def check_repeat(position: int, known: TokenRecord, record: TokenRecord) -> None:
    # repr tells apart what == does not: the two zeros.
    if known is not record and repr(known) != repr(record):
        raise IntegrityError(f"record {position} came twice with different contents")


@dataclass
class _Log:
    first: int  # The position at which this attempt starts.
    released: list[TokenRecord] = field(default_factory=list)
    early: dict[int, TokenRecord] = field(default_factory=dict)  # Past a gap.

    @property
    def end(self) -> int:
        return self.first + len(self.released)

    def is_continued_by(self, chunk: Chunk) -> bool:
        """The usual case, in which there is nothing to merge and nothing to refuse."""
        if self.early or chunk.start != self.end or not chunk.records:
            return False
        return not any(record.is_last for record in (*self.released[-1:], *chunk.records[:-1]))

    def add(self, position: int, record: TokenRecord) -> None:
        if position < self.first:
            raise IntegrityError(f"record {position} came, and the attempt starts at {self.first}")
        is_released = position < self.end
        known = (
            self.released[position - self.first] if is_released else self.early.setdefault(position, record)
        )
        check_repeat(position, known, record)

    def release(self) -> tuple[TokenRecord, ...]:
        count = len(self.released)
        while self.end in self.early:
            if self.released and self.released[-1].is_last:
                raise IntegrityError(f"record {self.end} came after the finish")
            self.released.append(self.early.pop(self.end))
        return tuple(self.released[count:])


class ReorderBuffer:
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
            log.released += chunk.records
            return chunk
        num_known = len(log.early)
        for position, record in enumerate(chunk.records, chunk.start):
            log.add(position, record)
        self.num_repeated += len(log.early) - num_known < len(chunk.records)
        self.num_reordered += chunk.start > log.end and len(log.early) > num_known
        start, ready = log.end, log.release()
        return chunk._replace(start=start, records=ready) if ready else None
