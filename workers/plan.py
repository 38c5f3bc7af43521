"""What a scheduler sends its workers, and what comes back.

Types that are made once a row or once a token are named tuples, which pickle several times faster.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from seriatim.workers.params import SamplingParams
from seriatim.workers.vision.images import ImageSpan

FinishReason = Literal["stop", "length"]
# Why a position has no token: the masks left none, the logits were not finite, or the grammar cost too much.
Failure = Literal["masked", "overflow", "grammar"]
# Padding rows write here, so the block pool never hands it out.
NULL_BLOCK = 0


@dataclass(frozen=True, slots=True)
class Admission:
    """Everything a worker needs to take up a sequence, new or preempted. It replaces the seat's last one."""

    seat: int
    sequence: int
    epoch: int
    tokens: tuple[int, ...]  # The prompt, then any output already committed.
    prompt_len: int
    num_computed: int  # Leading tokens whose keys and values are in the cache already.
    next_record: int  # The position of the next token to report.
    choice: int  # Sets this sequence's noise apart from its siblings'.
    params: SamplingParams
    images: tuple[ImageSpan, ...] = ()  # The workers hold their embeddings.


class Row(NamedTuple):
    """One sequence's share of a plan: `num_tokens` in the first pass, then one in each further pass."""

    seat: int
    sequence: int
    epoch: int
    num_tokens: int
    num_passes: int
    new_blocks: tuple[tuple[int, ...], ...]  # Appended to each of the sequence's block tables.
    num_spare: int = 0  # How much further right drafts may take it.

    @property
    def num_slots(self) -> int:
        return self.num_tokens + self.num_passes - 1


@dataclass(frozen=True, slots=True)
class Plan:
    number: int
    admissions: tuple[Admission, ...]
    rows: tuple[Row, ...]


class TokenRecord(NamedTuple):
    """One sampled token, or one prompt token when the prompt is scored."""

    token_id: int
    logprob: float | None = None
    rank: int | None = None
    top: tuple[tuple[int, float], ...] = ()
    finish: FinishReason | None = None
    failure: Failure | None = None  # It stands in for a token, so it cannot overtake the tokens before it.

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.failure is not None


class RowResult(NamedTuple):
    sequence: int
    epoch: int
    num_computed: int
    records: tuple[TokenRecord, ...]


@dataclass(slots=True)
class DraftCounts:
    num_drafts: int = 0
    num_drafted: int = 0  # Tokens.
    num_accepted: int = 0


@dataclass(frozen=True, slots=True)
class PlanResult:
    number: int
    rows: tuple[RowResult, ...]  # In the plan's order.
    drafts: DraftCounts | None = None  # Since the workers started, if they speculate.
