"""Guessing a sequence's next tokens, so that one pass can compute several positions.

A guess never becomes output. The sampler picks every token as it would anyway, and a right guess only means
that the logits for the next pick are there already.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Protocol


@dataclass(frozen=True)
class Speculation:
    method: str
    num_tokens: int  # The longest draft.
    lookup_min: int
    lookup_max: int


class Proposer(Protocol):
    """One sequence's guesses. Every rank makes its own, so they may depend on nothing but the tokens."""

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow. From one call to the next, `tokens` only grows."""


class NgramProposer:
    """What followed the last time that the latest tokens came up, in the prompt or in the output."""

    def __init__(self, speculation: Speculation) -> None:
        self._shortest, self._longest = speculation.lookup_min, speculation.lookup_max
        self._text = ""  # A character for each token, since a string has a fast search and needs no index.

    def propose(self, tokens: list[int], most: int) -> list[int]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        if not (end := self._match_end()):
            return []
        # The longer the two places have agreed, the further they are trusted to go on.
        length = 1
        while length < min(most, end) and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        return list(islice(cycle(tokens[end : end + length]), length))

    def _match_end(self) -> int:
        """Where the latest of the longest earlier matches ends, or 0."""
        text, end = self._text, len(self._text) - 1
        found = 0
        for length in range(self._shortest, min(self._longest, end) + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            found = end = start + length  # A longer match cannot end later than this one.
        return found


PROPOSERS: dict[str, Callable[[Speculation], Proposer]] = {"ngram": NgramProposer}
