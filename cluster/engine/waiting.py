"""The sequences that have no seat, in the order in which they get one."""

from collections import OrderedDict

from seriatim.cluster.engine.sequence import Sequence


class Waiting:
    """By priority. Within one, those that have run before, here or on another engine, go first."""

    def __init__(self) -> None:
        self._lines: dict[tuple[float, bool], OrderedDict[int, Sequence]] = {}
        self._line_of: dict[int, tuple[float, bool]] = {}

    def __len__(self) -> int:
        return len(self._line_of)

    def first(self) -> Sequence | None:
        return next(iter(self._lines[min(self._lines)].values())) if self._lines else None

    def count_ahead_of(self, priority: float) -> int:
        return sum(len(line) for key, line in self._lines.items() if key[0] <= priority)

    def add(self, sequence: Sequence) -> None:
        """One that was preempted goes to the head of its line."""
        is_new = not (sequence.epoch or sequence.request.is_resumed)
        key = self._line_of[sequence.number] = (sequence.priority, is_new)
        line = self._lines.setdefault(key, OrderedDict())
        line[sequence.number] = sequence
        line.move_to_end(sequence.number, last=not sequence.epoch)

    def discard(self, sequence: Sequence) -> bool:
        if (key := self._line_of.pop(sequence.number, None)) is not None:
            del self._lines[key][sequence.number]
            if not self._lines[key]:
                del self._lines[key]
        return key is not None
