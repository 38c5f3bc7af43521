"""Merging chunks, in whatever order and grouping they come, into one gapless log per choice."""

from dataclasses import dataclass, field

from seriatim.cluster.output.chunk import Chunk
from seriatim.workers.plan import TokenRecord


class IntegrityError(Exception):
    """Two chunks disagree, so the stream cannot be trusted."""


@dataclass
class _Log:
    released: list[TokenRecord] = field(default_factory=list)
    early: dict[int, TokenRecord] = field(default_factory=dict)  # Past a gap.

    def add(self, position: int, record: TokenRecord) -> None:
        known = (
            self.released[position]
            if position < len(self.released)
            else self.early.setdefault(position, record)
        )
        # repr tells apart what == does not: the two zeros.
        if known is not record and repr(known) != repr(record):
            raise IntegrityError(f"record {position} came twice with different contents")

    def release(self) -> tuple[TokenRecord, ...]:
        start = len(self.released)
        while len(self.released) in self.early:
            if self.released and self.released[-1].is_last:
                raise IntegrityError(f"record {len(self.released)} came after the finish")
            self.released.append(self.early.pop(len(self.released)))
        return tuple(self.released[start:])


class ReorderBuffer:
    def __init__(self) -> None:
        self._attempts: dict[str, int] = {}
        self._logs: dict[str, dict[int, _Log]] = {}

    def open(self, request_id: str, num_choices: int, attempt: int = 0) -> None:
        """Opening an id again, for a later attempt, keeps its logs."""
        self._attempts[request_id] = attempt
        self._logs.setdefault(request_id, {choice: _Log() for choice in range(num_choices)})

    def close(self, request_id: str) -> None:
        self._attempts.pop(request_id, None)
        self._logs.pop(request_id, None)

    def close_choice(self, request_id: str, choice: int) -> None:
        self._logs.get(request_id, {}).pop(choice, None)

    def wants(self, chunk: Chunk) -> bool:
        return (
            self._attempts.get(chunk.request_id) == chunk.attempt
            and chunk.choice in self._logs[chunk.request_id]
        )

    def put(self, chunk: Chunk) -> Chunk | None:
        """The records that this chunk makes ready, which may be none, or more than its own."""
        if not self.wants(chunk):
            return None
        log = self._logs[chunk.request_id][chunk.choice]
        for position, record in enumerate(chunk.records, chunk.start):
            log.add(position, record)
        start, ready = len(log.released), log.release()
        return chunk._replace(start=start, records=ready) if ready else None
