"""What a scheduler sends its workers, and what comes back.

Pickle calls Python code for every named tuple, and none for a plain one. So plans and results send their rows
and records as plain values.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from seriatim.workers.protocol.images import ImageSpan
from seriatim.workers.protocol.sampling_params import SamplingParams

FinishReason = Literal["stop", "length"]
# Why a position has no token: the masks left none, the logits were not finite, or the grammar cost too much.
# The engine adds one for a sequence that a pause has aborted.
Failure = Literal["masked", "overflow", "grammar", "aborted"]
# Padding rows write here, so the block pool never hands it out.
NULL_BLOCK = 0


@dataclass(frozen=True, slots=True)
class NewSequenceData:
    """Everything a worker needs to take up a sequence, new or preempted.

    It replaces the last at its index.
    """

    seq_index: int
    sequence: int
    epoch: int
    tokens: tuple[int, ...]  # The prompt, then any output already committed.
    prompt_len: int
    num_computed: int  # Leading tokens whose keys and values are in the cache already.
    next_record: int  # The position of the next token to report.
    choice: int  # Sets this sequence's noise apart from its siblings'.
    params: SamplingParams
    images: tuple[ImageSpan, ...] = ()  # The workers hold their embeddings.
    adapter: tuple[int, str] | None = None  # Its slot, and the key of one that the workers hold.
    # For recurrent layers: the slot with the state after `num_computed` tokens, and others to fill, each
    # with the number of tokens that its state is to cover.
    first_state: int | None = None
    snapshots: tuple[tuple[int, int], ...] = ()


class ScheduledSequence(NamedTuple):
    """One sequence's share of a plan: `num_tokens` in the first pass, then one in each further pass."""

    seq_index: int
    sequence: int
    epoch: int
    num_tokens: int
    num_passes: int
    new_blocks: tuple[tuple[int, ...], ...]  # Appended to each of the sequence's block tables.
    num_spare: int = 0  # How much further right drafts may take it.
    last_token: int | None = None  # Its one input, for the stages of a pipeline that do not sample.

    @property
    def num_slots(self) -> int:
        return self.num_tokens + self.num_passes - 1


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    """A plan: the work of one step, for every rank."""

    number: int
    new_seqs: tuple[NewSequenceData, ...]
    rows: tuple[ScheduledSequence, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_plan, (self.number, self.new_seqs, [row[:] for row in self.rows])


def _unpack_plan(number: int, new_seqs: tuple[NewSequenceData, ...], rows: list[Any]) -> SchedulerOutput:
    return SchedulerOutput(number, new_seqs, tuple([tuple.__new__(ScheduledSequence, row) for row in rows]))


class TokenRecord(NamedTuple):
    """One sampled token, or one prompt token when the prompt is scored."""

    token_id: int
    logprob: float | None = None
    rank: int | None = None
    top: tuple[tuple[int, float], ...] = ()
    finish: FinishReason | None = None
    failure: Failure | None = None  # It stands in for a token, so it cannot overtake the tokens before it.
    top_ranks: tuple[int, ...] = ()  # Of `top`, if it lists chosen tokens and not the best.
    experts: bytes = b""  # As [positions, layers, k] uint16, for the positions since the last record's.

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.failure is not None


bare_record = cache(TokenRecord)  # One that says nothing but its token. A vocabulary bounds the cache.
_NO_DETAILS = TokenRecord(0)[1:]


def pack_records(records: Iterable[TokenRecord]) -> list[Any]:
    """One that says nothing but its token becomes that token."""
    return [record[0] if record[1:] == _NO_DETAILS else record[:] for record in records]


def unpack_records(packed: list[Any]) -> tuple[TokenRecord, ...]:
    return tuple([TokenRecord(*each) if type(each) is tuple else bare_record(each) for each in packed])


class SequenceOutput(NamedTuple):
    """What one plan made of one sequence."""

    sequence: int
    epoch: int
    num_computed: int
    records: tuple[TokenRecord, ...]


@dataclass(slots=True)
class DraftCounts:
    """How many drafts and draft tokens were made, and how many tokens were right."""

    num_drafts: int = 0
    num_drafted: int = 0  # Tokens.
    num_accepted: int = 0


@dataclass(frozen=True, slots=True)
class ModelRunnerOutput:
    """The result of one plan."""

    number: int
    rows: tuple[SequenceOutput, ...]  # In the plan's order.
    drafts: DraftCounts | None = None  # Since the workers started, if they speculate.

    def __reduce__(self) -> tuple[Any, ...]:
        rows = [(row[:3], pack_records(row.records)) for row in self.rows]
        return _unpack_result, (self.number, rows, self.drafts)


def _unpack_result(number: int, rows: list[Any], drafts: DraftCounts | None) -> ModelRunnerOutput:
    results = [tuple.__new__(SequenceOutput, (*head, unpack_records(records))) for head, records in rows]
    return ModelRunnerOutput(number, tuple(results), drafts)
