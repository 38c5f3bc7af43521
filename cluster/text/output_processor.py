"""A request's chunks, already in order, turned into its events."""

import math
from typing import NamedTuple

from seriatim.cluster.protocol.chunk import Chunk, Waits
from seriatim.cluster.protocol.errors import RequestError, bad_field, unavailable
from seriatim.cluster.protocol.request import EngineRequest
from seriatim.cluster.protocol.state import Version
from seriatim.cluster.text.pipeline import Delta, TextOptions, TextPipeline
from seriatim.cluster.text.vocabulary import Vocabulary
from seriatim.workers.protocol.scheduler_output import Failure, TokenRecord


class Stretch(NamedTuple):
    """From this output token of a choice on, other weights made it.

    A scored prompt's tokens count below 0.
    """

    start: int
    version: Version
    fingerprint: str


def _explain(failure: Failure, constrained_by: str | None) -> RequestError:
    if failure == "aborted":
        return unavailable("a pause aborted the request while its prompt was being scored")
    if failure == "overflow":
        problem = "the model's logits are not finite; if it runs in float16, try --dtype bfloat16"
        return RequestError(problem, status=500)
    if constrained_by is None:
        problem = "allowed_token_ids, bad_words and min_tokens together leave no token to pick"
        return RequestError(problem, "bad_words")
    if failure == "grammar":
        return bad_field(
            constrained_by,
            "grew too costly to follow: it is too ambiguous or repeats too much",
            "invalid_constraint",
        )
    return bad_field(
        constrained_by, "comes to a dead end, alone or with allowed_token_ids, bad_words or stop_token_ids"
    )


class OutputProcessor:
    """Runs the text pipeline of each of a request's choices.

    Each choice gives an opening event, then its text, and ends exactly once.
    """

    def __init__(self, request: EngineRequest, vocabulary: Vocabulary, options: TextOptions) -> None:
        self.request = request
        self._constrained_by = options.constrained_by
        choices = request.choices
        self._pipelines = [
            TextPipeline(i, vocabulary, options, choice.params) for i, choice in enumerate(choices)
        ]
        self._scores: dict[int, list[TokenRecord]] = {}  # Of the prompts that are being scored.
        # By a choice whose prompt is still being scored: the others that show those scores, and their chunks.
        self._followers: dict[int, dict[int, list[Chunk]]] = {}
        for index, choice in enumerate(choices):
            if choice.scored_by is not None and choices[choice.scored_by].num_prompt_records:
                self._followers.setdefault(choice.scored_by, {})[index] = []
        # Scores, until a choice's first event has them.
        self._openings: dict[int, tuple[TokenRecord, ...]] = {}
        self.open_choices = set(range(len(choices)))
        self.num_records = [0] * len(choices)
        self.num_cached_tokens = [0] * len(choices)
        self.waits: dict[int, Waits] = {}
        self.fingerprint: str | None = None
        self.stretches: list[list[Stretch]] = [[] for _ in choices]
        self.is_mixed = False  # The weights changed during it.
        self.engine: str | None = None  # The last that it was sent to.
        self.is_direct = False  # Its messages to the client cost little.
        self.deadline = math.inf  # On the event loop's clock.
        self.error: RequestError | None = None  # Raise it once the events before it are sent.

    def start(self) -> list[Delta]:
        """The events of choices that ask nothing of the model."""
        waiting = {index for followers in self._followers.values() for index in followers}
        return [event for i in sorted(self.open_choices - waiting) for event in self._end_if_idle(i)]

    def feed(self, chunk: Chunk) -> list[Delta]:
        index = chunk.choice
        scorer = self.request.choices[chunk.choice].scored_by
        if scorer in self._followers:
            self._followers[scorer][index].append(chunk)
            return []
        events = self._feed(chunk)
        if (
            index in self._followers
            and self.num_records[index] >= self.request.choices[index].num_prompt_records
        ):
            for follower, chunks in self._followers.pop(index).items():
                events += self._end_if_idle(follower)
                events += (event for early in chunks for event in self._feed(early))
        return events

    def _end_if_idle(self, index: int) -> list[Delta]:
        if self.request.choices[index].needs_model:
            return []
        self.open_choices.remove(index)
        return [self._opening(index), Delta(index, finish_reason="length")]

    def _opening(self, index: int) -> Delta:
        return Delta(index, prompt=self._openings.pop(index, ()))

    def _feed(self, chunk: Chunk) -> list[Delta]:
        index = chunk.choice
        if index not in self.open_choices:
            return []
        if chunk.start != self.num_records[index]:
            raise RuntimeError(
                f"choice {index} got record {chunk.start} when {self.num_records[index]} was due"
            )
        self.is_mixed |= self.fingerprint != chunk.fingerprint and any(self.stretches)
        self.fingerprint = chunk.fingerprint
        own = self.stretches[index]
        if not own or own[-1][1:] != (chunk.version, chunk.fingerprint):
            start = chunk.start - self.request.choices[index].num_prompt_records
            own.append(Stretch(start, chunk.version, chunk.fingerprint))
        self.num_cached_tokens[index] = chunk.num_cached_tokens
        if chunk.waits:
            self.waits.setdefault(index, chunk.waits)
        events: list[Delta] = []
        has_opened = self.num_records[index] > self.request.choices[index].num_prompt_records
        position = 0
        while position < len(chunk.records):
            if has_opened and (plain := self._pipelines[index].feed_plain(chunk.records[position:])):
                events += plain
                position += len(plain)
                self.num_records[index] += len(plain)
                continue
            record = chunk.records[position]
            position += 1
            num_output = self.num_records[index] - self.request.choices[index].num_prompt_records
            if record.failure == "aborted" and num_output >= 0:
                self.open_choices.remove(index)
                return [
                    *events,
                    *([] if num_output else [self._opening(index)]),
                    self._pipelines[index].abort(),
                ]
            if record.failure is not None:
                self.error = _explain(record.failure, self._constrained_by)
                break
            events += self._take(index, record)
            if events and events[-1].finish_reason is not None:
                self.open_choices.remove(index)
                break
        return events

    def _take(self, index: int, record: TokenRecord) -> list[Delta]:
        position = self.num_records[index]
        scored = self.request.choices[index].num_prompt_records
        self.num_records[index] += 1
        if position < scored:
            self._scores.setdefault(index, []).append(record)
            if position + 1 == scored:
                sharers = (index, *self._followers.get(index, ()))
                self._openings |= dict.fromkeys(sharers, tuple(self._scores.pop(index)))
            return [self._opening(index), Delta(index, finish_reason=record.finish)] if record.finish else []
        events = [self._opening(index)] if position == scored else []
        if delta := self._pipelines[index].feed(record):
            events.append(delta)
        return events
