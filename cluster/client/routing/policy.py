"""Choosing among engines that could all take a request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from seriatim.cluster.client.routing.prefixes import PrefixIndex, tokens_in
from seriatim.cluster.protocol.outcome import PrefixHashes

_TOKENS_PER_SEQUENCE = 64  # Computing so many again is taken to cost as much as one more neighbour.
_SLACK = 4


@dataclass(eq=False)
class Candidate:
    """An engine's load, as the routing policy sees it."""

    index: PrefixIndex = field(default_factory=PrefixIndex)
    own_load: int = 0  # Sequences that this ingress has there.
    other_load: int = 0  # The rest, as last reported. One that waits counts twice.
    last_turn: int = 0
    adapters: frozenset[str] = frozenset()  # The keys of those that it holds.

    @property
    def load(self) -> int:
        return self.own_load + self.other_load


_Candidate = TypeVar("_Candidate", bound=Candidate)


def by_prefix(
    candidates: Sequence[_Candidate], prefix_hashes: PrefixHashes, turn: int, adapter: str | None = None
) -> _Candidate:
    """The holder of the adapter or the longest prefix, unless it has a quarter more load, and 4 besides.

    A lead of under an eighth of the prompt is ignored, or a template's header would draw every request.
    Only new text uses up an engine's turn, so that new prefixes are dealt out evenly to idle engines.
    """
    matches = {each: each.index.match(prefix_hashes) for each in candidates}
    best = max(matches.values())
    most = _SLACK + min(each.load for each in candidates) / 4

    def cost(each: _Candidate) -> tuple[float, int]:
        lost = best - matches[each]
        penalty = min(lost / _TOKENS_PER_SEQUENCE, most) if 8 * lost >= tokens_in(prefix_hashes) else 0
        penalty = most if adapter and adapter not in each.adapters else penalty
        return each.load + penalty, each.last_turn

    chosen = min(candidates, key=cost)
    if 2 * matches[chosen] <= tokens_in(prefix_hashes):
        chosen.last_turn = turn
    chosen.index.add(prefix_hashes)
    if adapter:
        chosen.adapters |= {adapter}
    return chosen


def in_turn(
    candidates: Sequence[_Candidate], prefix_hashes: PrefixHashes, turn: int, adapter: str | None = None
) -> _Candidate:
    chosen = min(candidates, key=lambda each: each.last_turn)
    chosen.last_turn = turn
    return chosen


POLICIES = {"prefix": by_prefix, "round_robin": in_turn}
