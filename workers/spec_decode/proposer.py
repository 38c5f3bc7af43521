"""The interface of whatever guesses a sequence's next tokens, so that one pass can compute several positions.

A guess never becomes output. The sampler picks every token as it would anyway, and a right guess only means
that the logits for the next pick are there already.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from seriatim.workers.config.worker import Speculation

if TYPE_CHECKING:
    from seriatim.kernels.interface import SamplingState
    from seriatim.workers.devices.base import Device
    from seriatim.workers.distributed.collectives import Communicator
    from seriatim.workers.models.causal_lm import CausalLM


class Target(NamedTuple):
    """The served model on this rank, and the state from which its tokens are sampled."""

    model: "CausalLM"
    sampling: "SamplingState"
    device: "Device"
    ranks: "Communicator"


class DraftRequest(NamedTuple):
    """One sequence that can take a draft of up to `most` tokens."""

    seq_index: int
    tokens: list[int]
    most: int


class Proposer(ABC):
    """Makes the drafts of a whole pass at once, so it can run a model of its own as one batch.

    Every rank has one, and they must all make the same drafts.
    """

    cost = 0.0  # Of drafting one more token, as a share of one of the target's passes.

    def __init__(self, speculation: Speculation, target: Target) -> None:
        self._speculation = speculation
        self._target = target

    @abstractmethod
    def start(self, seq_index: int) -> None:
        """A new sequence has this index from now on."""

    def observe(self, spans: Sequence[tuple[int, int, int]]) -> None:  # noqa: B027
        """The target has just been given these spans: each a sequence index, a start and a stop."""

    def is_promising(self, request: DraftRequest) -> bool:
        """Whether a draft is likely. If one is, a GPU's host waits for the last pass's tokens to make it."""
        return True

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        """A draft for each, which may be empty. Its end may be cut off, if the pass is full."""
