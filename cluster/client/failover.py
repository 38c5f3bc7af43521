"""One request across its attempts: what has arrived, what to ask for next, and when to give up."""

from dataclasses import dataclass, field, replace

from seriatim.cluster.output.reorder import IntegrityError, check_repeat
from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.errors import RequestError, unavailable
from seriatim.cluster.protocol.outcome import RetryableFailure
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.protocol.scheduler_output import TokenRecord

STRIKES_TO_RUN_ALONE = 2
MAX_BLAMELESS_RETRIES = 32


@dataclass(slots=True)
class _Log:
    token_ids: list[int] = field(default_factory=list)  # Of a scored prompt's records too.
    last: TokenRecord | None = None
    num_cached_tokens: int = 0
    version: int = 0


class Failover:
    """The tokens that a request has received, from which its next attempt is made.

    If a trainer controls the server, the weights may change between two records. A resubmission then repeats
    no record, since that one might rightly differ.
    """

    def __init__(self, request: EngineRequest, max_failovers: int, is_controlled: bool = False) -> None:
        self._num_repeated = 0 if is_controlled else 1
        # Of the weights, once a record has come. With None, no engine with another fingerprint will do.
        self.version: int | None = None
        self._follows_updates = is_controlled
        self._request = request
        self._max_failovers = max_failovers
        # Those that still need records. A later attempt leaves out the rest.
        self.open_choices = {i: _Log() for i, choice in enumerate(request.choices) if choice.needs_model}
        self.fingerprint: str | None = None  # Any engine will do until a record has come.
        self.attempt = self._num_retries = self._num_strikes = 0

    def resubmission(self) -> EngineRequest:
        """The current attempt. Each choice starts one record back, so that the engines can be compared."""
        if not self._num_retries:
            return replace(self._request, attempt=self.attempt)
        choices = tuple(self._resumed(index, choice) for index, choice in enumerate(self._request.choices))
        is_suspect = self._num_strikes >= STRIKES_TO_RUN_ALONE
        return replace(
            self._request, choices=choices, attempt=self.attempt, is_resumed=True, is_suspect=is_suspect
        )

    def _resumed(self, index: int, choice: Choice) -> Choice:
        if (log := self.open_choices.get(index)) is None:
            return replace(choice, has_ended=True)
        kept = log.token_ids[: max(0, len(log.token_ids) - self._num_repeated)]
        return replace(choice, num_records=len(kept), output=tuple(kept[choice.num_prompt_records :]))

    def accept(self, chunk: Chunk) -> Chunk | None:
        """What is new in a chunk that the output actor released. It raises IntegrityError."""
        if chunk.attempt != self.attempt or (log := self.open_choices.get(chunk.choice)) is None:
            return None
        self._check_origin(chunk, log)
        if log.last is None:
            log.num_cached_tokens = chunk.num_cached_tokens
        elif self.attempt:
            num_repeats = len(log.token_ids) - chunk.start
            if num_repeats:
                check_repeat(chunk.start, log.last, chunk.records[0])
            chunk = chunk._replace(
                start=len(log.token_ids),
                records=chunk.records[num_repeats:],
                num_cached_tokens=log.num_cached_tokens,
            )
        if not chunk.records:
            return None
        log.token_ids += (record.token_id for record in chunk.records)
        log.last = chunk.records[-1]
        if log.last.is_last:
            del self.open_choices[chunk.choice]
        return chunk

    def pin(self, fingerprint: str) -> None:
        """For a replay, which only that fingerprint can repeat."""
        self.fingerprint = fingerprint
        self._follows_updates = False

    def _check_origin(self, chunk: Chunk, log: _Log) -> None:
        """Another choice's chunk may have overtaken this one, so it may be of an earlier version."""
        number = chunk.version.number
        is_other_version = self.version is not None and number != self.version and number >= log.version
        if self.fingerprint not in (None, chunk.fingerprint) and not is_other_version:
            raise IntegrityError("its records came from engines with different fingerprints")
        log.version = number
        if number >= (self.version or 0):
            self.fingerprint = chunk.fingerprint
            self.version = number if self._follows_updates else None

    def redirect(self) -> None:
        """Move on to the next attempt, since this one was turned away unseen."""
        self.attempt += 1

    def retry(self, retryable: RetryableFailure) -> None:
        """Move on to the next attempt, or raise the error that ends the request."""
        self.attempt += 1
        self._num_retries += 1
        self._num_strikes += retryable.blame in ("shared", "sole")
        if retryable.blame == "sole":
            problem = f"engines failed {self._num_strikes} times under this request, the last with it alone"
            raise RequestError(f"{problem}: {retryable.reason}", status=500, code="request_fails_engines")
        if not self._max_failovers and retryable.blame != "declined":
            raise unavailable(f"{retryable.reason}, and max_failovers is 0")
        if self._num_strikes > self._max_failovers:
            problem = (
                f"engines failed {self._num_strikes} times under this request, which is past max_failovers"
            )
            raise RequestError(f"{problem}: {retryable.reason}", status=503, code="too_many_failovers")
        if self._num_retries - self._num_strikes > MAX_BLAMELESS_RETRIES:
            raise unavailable(f"{retryable.reason}, and the request has been sent {self.attempt} times")
