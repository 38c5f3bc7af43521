"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple


class StopMatch(NamedTuple):
    """A stop string, and where it was found."""

    stop: str
    start: int  # In characters from the start of the whole text.

    @property
    def end(self) -> int:
        return self.start + len(self.stop)


@lru_cache(maxsize=256)
def _borders(stop: str) -> list[int]:
    """For each prefix of the stop, its longest proper ending that is a prefix too (Knuth-Morris-Pratt)."""
    borders = [0, 0]
    for char in stop[1:]:
        borders.append(_advance(stop, borders, borders[-1], char))
    return borders


def _advance(stop: str, borders: list[int], matched: int, char: str) -> int:
    while matched and stop[matched] != char:
        matched = borders[matched]
    return matched + (stop[matched] == char)


class StopMatcher:
    """Finds the first stop string in a growing text.

    The stop that ends first wins, and then the longer, so how the text is cut up makes no difference.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [(stop, _borders(stop)) for stop in sorted(stops, key=len, reverse=True)]
        self._matched = [0] * len(stops)  # How much of each stop the text ends with.
        self._length = 0

    @property
    def safe_length(self) -> int:
        """No stop can start before this."""
        return self._length - max(self._matched, default=0)

    def feed(self, text: str, armed: bool = True) -> StopMatch | None:
        """Look for a stop that ends within `text`. Until it is first `armed`, no stop can start."""
        start = self._length
        self._length = self._length + len(text)
        for end, char in enumerate(text if armed and self._stops else "", start + 1):
            for index, (stop, borders) in enumerate(self._stops):
                self._matched[index] = _advance(stop, borders, self._matched[index], char)
                if self._matched[index] == len(stop):
                    return StopMatch(stop, end - len(stop))
        return None
