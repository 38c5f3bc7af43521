"""The interface of whatever guesses a sequence's next tokens, so that one pass can compute several positions.

A guess never becomes output. The sampler picks every token as it would anyway, and a right guess only means
that the logits for the next pick are there already.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple


class DraftRequest(NamedTuple):
    """One sequence that can take a draft of up to `most` tokens."""

    seq_index: int
    tokens: list[int]
    most: int


class Proposer(ABC):
    """Makes the drafts of a whole pass at once, so it can run a model of its own as one batch.

    Its constructor takes the `Speculation` settings and the target model. Every rank has one, and they must
    all make the same drafts.
    """

    @abstractmethod
    def start(self, seq_index: int) -> None:
        """A new sequence has this index from now on."""

    def is_promising(self, request: DraftRequest) -> bool:
        """Whether a draft is likely. If one is, a GPU's host waits for the last pass's tokens to make it."""
        return True

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        """A draft for each, which may be empty. Its end may be cut off, if the pass is full."""
