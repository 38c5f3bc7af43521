"""Coalescing: when a stream's events are sent. Each event is still written on its own, so no byte moves.

A message to a client costs about the same whatever its size, and on a CPU that comes out of the model's time.
So each token leaves when it is made until messages are too many, and from then on a stream's are fewer and
larger.
"""

from seriatim.cluster.text.pipeline import Delta

# All of an ingress's streams together send about this many for each of the machine's cores.
_DIRECT_MESSAGES_PER_CORE_S = 600
_SERVE_MESSAGES_PER_CORE_S = 60


def gap_s(num_streams: int, num_cores: int, most_s: float, is_direct: bool) -> float:
    """The least time between two messages of one stream."""
    rate = _DIRECT_MESSAGES_PER_CORE_S if is_direct else _SERVE_MESSAGES_PER_CORE_S
    return min(most_s, num_streams / (rate * num_cores))


class Outbox:
    """One request's events that are not yet sent. A choice's opening, first token and finish never wait."""

    def __init__(self) -> None:
        self.events: list[Delta] = []
        self.due = 0.0  # When they have to go.
        self._begun: set[int] = set()

    def add(self, events: list[Delta]) -> None:
        self.events += events
        for event in events:
            if event.finish_reason or event.choice not in self._begun:
                self.due = 0.0
                if event.tokens:
                    self._begun.add(event.choice)

    def empty(self, next_due: float) -> list[Delta]:
        events = self.events
        self.events = []
        self.due = next_due
        return events
