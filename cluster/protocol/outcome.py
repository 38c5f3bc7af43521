"""What an engine answers a call with."""

from dataclasses import dataclass
from typing import Literal

from seriatim.cluster.protocol.errors import RequestError

PrefixHashes = tuple[int, ...]  # Of a prompt's beginnings, from the shortest.
# What a request had to do with its attempt's end. "declined" means that nothing failed: it has to move.
Blame = Literal["declined", "none", "shared", "sole"]


@dataclass(frozen=True)
class RetryableFailure:
    """An attempt ended early, and another might succeed."""

    reason: str
    blame: Blame


class GrammarWanted:
    """The request left out a grammar that the engine does not hold."""


class QueueFull:
    """Too many sequences wait ahead of the request."""


# The tuple is each choice's final number of records.
Outcome = tuple[int, ...] | RequestError | RetryableFailure | GrammarWanted | QueueFull


@dataclass(frozen=True)
class EngineStatus:
    """An engine's health, load and counters."""

    name: str
    failure: str | None
    config_hash: str
    fingerprint: str
    max_model_len: int
    num_running: int
    num_waiting: int
    num_blocks: int
    num_used_blocks: int
    num_preemptions: int
    num_images_encoded: int
    num_resumed: int  # Requests that it took up in the middle of their output.
    cache_tokens: int  # How much its prefix cache can hold.
    num_prompts: int  # That it has ever taken.
    prefixes: tuple[PrefixHashes, ...]  # Of those that the caller has not heard of.
    longest_output: int = 0  # The most records that a running sequence has.
    num_drafts: int = 0
    num_drafted: int = 0
    num_accepted: int = 0
    version: int = 0  # Of its weights.
    adapters: frozenset[str] = frozenset()  # The keys of those that its workers hold.

    @property
    def cache_usage(self) -> float:
        return self.num_used_blocks / self.num_blocks
