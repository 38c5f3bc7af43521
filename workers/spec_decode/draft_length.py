"""Chooses each draft's length from how the sequence's earlier drafts fared, down to none where they lose.

It reckons with counts and sizes and never with a clock, so every rank chooses alike.
"""

from collections.abc import Sequence

# What one more row adds to a pass, as a share of a pass of one row.
ROW_COST = {"cpu": 0.14, "cuda": 0.02}
_MEMORY = 0.96  # What an earlier trial still counts for, after each new one.
_LONGEST_PAUSE = 128  # Tokens between two trials, while drafts lose.


class DraftLength:
    """One sequence's record. It starts hopeful. `token_cost` is that of drafting and checking one token."""

    def __init__(self, token_cost: float) -> None:
        self._token_cost = token_cost
        self._hits = 3.4
        self._trials = 4.0
        self._last: tuple[int, Sequence[int]] = (0, ())
        self._pause = 8
        self._next_trial = 0

    def note(self, position: int, draft: Sequence[int]) -> None:
        self._last = position, draft
        self._next_trial = position + self._pause

    def choose(self, tokens: list[int], most: int) -> int:
        """The length that gives the most tokens for the time, given the sequence's tokens so far."""
        self._judge(tokens)
        chance = self._hits / self._trials
        best_length = 0
        best_rate = expected = 1.0
        for length in range(1, most + 1):
            expected += chance**length
            if (rate := expected / (1 + length * self._token_cost)) <= best_rate:
                break
            best_length = length
            best_rate = rate
        if best_length:
            self._pause = 8
        elif most and len(tokens) >= self._next_trial and self._token_cost < 1:
            return 1
        return best_length

    def _judge(self, tokens: list[int]) -> None:
        position, draft = self._last
        if not draft or len(tokens) <= position:
            return
        self._last = (0, ())
        for guess, token in zip(draft, tokens[position:], strict=False):
            self._hits = self._hits * _MEMORY + (guess == token)
            self._trials = self._trials * _MEMORY + 1
            if guess != token:
                self._pause = min(_LONGEST_PAUSE, 2 * self._pause)
                return
        self._pause = 2
