"""What an ingress knows of one engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from seriatim.cluster.client.routing.policy import Candidate
from seriatim.cluster.protocol.outcome import EngineStatus, RetryableFailure


class EngineReplica(Candidate):
    """One engine's last status, and the attempts that this ingress has on it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.fingerprint = ""
        self.version = 0
        self.max_model_len = 0
        self.failure: str | None = "an engine has not answered yet"
        self.status: EngineStatus | None = None
        self.has_left = False  # Serve no longer lists it, though it may still be finishing its requests.
        self.silent_beats = 0
        self.round = -1  # In which the last question that it answered was asked.
        self.num_prompts = 0
        self._attempts: dict[Callable[[RetryableFailure], None], None] = {}

    @property
    def is_ready(self) -> bool:
        return not (self.failure or self.has_left)

    def hear(self, status: EngineStatus, asked_in: int) -> None:
        self.failure = status.failure
        self.fingerprint = status.fingerprint
        self.version = status.version
        self.adapters = status.adapters
        self.round = asked_in
        self.status = status
        self.silent_beats = 0
        self.num_prompts = status.num_prompts
        self.max_model_len = status.max_model_len
        self.other_load = max(0, status.num_running + status.num_waiting - self.own_load) + status.num_waiting
        self.index.max_tokens = status.cache_tokens
        for prefix_hashes in status.prefixes:
            self.index.add(prefix_hashes)

    @contextmanager
    def running(self, num_sequences: int, end: Callable[[RetryableFailure], None]) -> Iterator[None]:
        self._attempts[end] = None
        self.own_load += num_sequences
        try:
            yield
        finally:
            del self._attempts[end]
            self.own_load -= num_sequences

    def retryable(self, reason: str) -> RetryableFailure:
        """For an attempt that it can no longer speak for. Any request may have killed it."""
        return RetryableFailure(reason, "declined" if self.has_left else "shared")

    def give_up(self, reason: str) -> None:
        self.failure = reason
        for end in self._attempts:
            end(self.retryable(reason))
