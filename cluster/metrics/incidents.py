"""What went wrong on the way from the engines to one ingress replica, and was put right."""

from dataclasses import dataclass


@dataclass(slots=True)
class Incidents:
    """Counts of failovers, moves, and reordered or repeated chunks."""

    num_failovers: int = 0  # Requests sent again since something failed.
    num_moves: int = 0  # Requests sent again since their engine was leaving.
    num_reordered: int = 0
    num_repeated: int = 0
