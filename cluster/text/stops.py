"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence
from typing import NamedTuple


class StopMatch(NamedTuple):
    stop: str
    start: int  # In characters from the start of the whole text.

    @property
    def end(self) -> int:
        return self.start + len(self.stop)


class StopMatcher:
    """The stop that ends first wins, and then the longer, so how the text is cut up makes no difference."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._tail = ""  # The longest ending of the text that could still grow into a stop.
        self.safe_length = 0  # No stop can start before this.

    def feed(self, text: str, armed: bool = True) -> StopMatch | None:
        """Look for a stop that ends within `text`. One that does so while not `armed` is passed over."""
        window = self._tail + text
        matches = [
            StopMatch(stop, self.safe_length + start)
            for stop in (self._stops if armed else ())
            if (start := window.find(stop, max(0, len(self._tail) - len(stop) + 1))) >= 0
        ]
        if matches:
            return min(matches, key=lambda match: (match.end, match.start))
        safe = min((_open_ending(window, stop) for stop in self._stops), default=len(window))
        self._tail, self.safe_length = window[safe:], self.safe_length + safe
        return None


def _open_ending(text: str, stop: str) -> int:
    """Where the longest ending of `text` that is a proper prefix of `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
