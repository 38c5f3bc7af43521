"""N-gram drafts: what followed the last time that the latest tokens came up, in the prompt or the output."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

from seriatim.workers.config.worker import Speculation
from seriatim.workers.spec_decode.proposer import DraftRequest, Proposer, Target


class NgramProposer(Proposer):
    """Proposes from each sequence's own tokens, and needs no model."""

    def __init__(self, speculation: Speculation, target: Target) -> None:
        super().__init__(speculation, target)
        self._searches: dict[int, NgramSearch] = {}

    def start(self, seq_index: int) -> None:
        self._searches[seq_index] = NgramSearch(self._speculation)

    def is_promising(self, request: DraftRequest) -> bool:
        return bool(self._searches[request.seq_index].propose(request.tokens, 1))

    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return [self._searches[seq_index].propose(tokens, most) for seq_index, tokens, most in requests]


class NgramSearch:
    """Finds repeats in one sequence, whose tokens only grow."""

    def __init__(self, speculation: Speculation) -> None:
        self._shortest = speculation.lookup_min
        self._longest = speculation.lookup_max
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
        text = self._text
        end = len(self._text) - 1
        found = 0
        for length in range(self._shortest, min(self._longest, end) + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            found = end = start + length  # A longer match cannot end later than this one.
        return found
