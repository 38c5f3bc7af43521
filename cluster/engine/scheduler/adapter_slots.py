"""Which LoRA adapters have the workers' slots, and whose turn is next."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice


class AdapterSlots:
    """Adapters that lack a slot queue for one, in order.

    For each that waits, the adapter that has had its slot the longest starts no more sequences, and gives the
    slot up once those that run have ended. So none starves, and the rest go on at full speed.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: dict[str, int] = {}  # By key, oldest first.
        self._num_running: Counter[str] = Counter()
        self._queue: dict[str, None] = {}
        self._unused: set[str] = set()  # These have got a slot, and have yet to start a sequence.

    def arrange(self, waiting: Iterable[str]) -> set[str]:
        """Given the adapters of the sequences that wait, returns those whose sequences may start."""
        wanted = dict.fromkeys(waiting)
        self._queue = {key: None for key in self._queue | wanted if key in wanted and key not in self._slots}
        self._unused &= wanted.keys()
        for key in list(self._queue):
            slot = len(self._slots)
            if slot == self._num_slots:
                idle = [
                    each for each in self._slots if not self._num_running[each] and each not in self._unused
                ]
                if not idle:
                    break
                slot = self._slots.pop(min(idle, key=wanted.__contains__))
            self._slots[key] = slot
            self._unused.add(key)
            del self._queue[key]
        draining = islice((key for key in self._slots if key not in self._unused), len(self._queue))
        return self._slots.keys() - draining

    def take(self, key: str) -> int:
        self._unused.discard(key)
        self._num_running[key] += 1
        return self._slots[key]

    def release(self, key: str) -> None:
        self._num_running -= Counter([key])
