"""Quarantine: a suspect request runs alone, so that one more failure names its cause."""

from seriatim.cluster.engine.scheduler.sequence import Sequence

# How far a suspect must get alone. Its earlier attempts delivered all but the plans that were in flight.
QUARANTINE_TOKENS = 16


class Quarantine:
    """Runs suspect requests alone, in turn.

    After each, the other requests get as many plans as it took, so many suspects starve nobody.
    """

    def __init__(self) -> None:
        self.suspects: dict[str, list[Sequence]] = {}  # Oldest first. They are in no other queue.
        self.current: list[Sequence] = []
        self._plans_owed = 0

    @property
    def is_due(self) -> bool:
        return bool(self.suspects) and not self.current and not self._plans_owed

    @property
    def is_passed(self) -> bool:
        """Choices that are waiting do not count: they might have to wait for the others' ends."""
        running = [each for each in self.current if each.seq_index is not None]
        return all(each.ended for each in self.current) or (bool(running) and all(map(_has_passed, running)))

    def begin(self) -> None:
        self.current = self.suspects.pop(next(iter(self.suspects)))
        self._plans_owed = 0

    def count_plan(self) -> None:
        self._plans_owed = self._plans_owed + 1 if self.current else max(0, self._plans_owed - 1)


def _has_passed(sequence: Sequence) -> bool:
    return (
        len(sequence.tokens) >= len(sequence.choice.prompt) + len(sequence.choice.output) + QUARANTINE_TOKENS
    )
