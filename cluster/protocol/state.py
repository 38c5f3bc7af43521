"""What a trainer or an operator has made of a running server. Its coordinator has it, and the rest follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

PauseMode = Literal["abort", "wait", "keep"]
MEMORY_TAGS = frozenset({"weights", "kv_cache"})


class Version(NamedTuple):
    """A version of the weights. A later one has a higher number, and a trainer may give it a label."""

    number: int = 0
    label: str = "default"


FIRST_VERSION = Version()


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. Engines know it only by its key, so a name can be given new content at any time."""

    name: str
    path: str
    key: str  # A hash of its content.
    files: Any = field(compare=False, repr=False)  # `AdapterFiles`, or a reference to them.


class Weights(NamedTuple):
    """A version's number, and its `WeightSet` or a reference to that."""

    number: int
    content: Any


@dataclass(frozen=True)
class ServerState:
    """Each change has the next revision."""

    revision: int = 0
    pause: PauseMode | None = None
    sleep: PauseMode | None = None
    freed: frozenset[str] = frozenset()  # Of MEMORY_TAGS.
    cache_epoch: int = 0
    weights: Weights | None = None  # None is the checkpoint that the server was started on.
    label: str = FIRST_VERSION.label
    proposal: Weights | None = None  # Every engine checks it, before any switches to it.
    adapters: Mapping[str, Adapter] = field(default_factory=dict)

    @property
    def version(self) -> Version:
        return Version(self.weights.number if self.weights else 0, self.label)

    @property
    def halt(self) -> PauseMode | None:
        return self.pause or self.sleep


class Place(NamedTuple):
    """A node's id, and one of its GPUs."""

    node: str
    gpu: str | None


@dataclass(frozen=True)
class Report:
    """What a follower tells the coordinator."""

    deployment_id: str
    name: str
    place: Place | None  # Of an engine's first rank. An ingress has none.
    known: int  # The latest revision that it has been given,
    applied: int  # and the one that it has put into effect.
    refusal: str = ""  # Of that one's proposal.
    state: ServerState | None = None  # The one that it knows, for a coordinator that has lost it.
