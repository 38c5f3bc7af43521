"""The order in which sequences get to run, and get KV blocks. It has three levels.

1. Tenants, which are API keys, get equal shares of the engine.
2. A tenant's requests go by priority. Within one they take turns, oldest first, and a turn is a sixteenth of
   `max_num_seqs`. So a few choices stay together and share their prompt, and a thousand cannot fill the
   batch.
3. An eighth of the engine is kept for the tenant's least served traffic, by priority and size. So neither
   urgent nor large requests can keep a small one waiting.

The order depends on which requests there are, not on which are running, so it does not oscillate.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, groupby, islice
from operator import attrgetter, itemgetter

from seriatim.cluster.engine.scheduler.sequence import RequestState, Sequence

_TURNS = 16
_RESERVED_ONE_IN = 8
_MOST_CLASSES = 64  # The oldest. Priorities may all differ, as when they are deadlines.
# A request's standing within its priority.
_STARTED, _RESUMED, _NEW = range(3)


class FairShare:
    """Orders the live sequences of an engine's requests.

    A sequence's weight is the larger of its shares of the batch and of the KV cache, counted in units of
    which the whole engine has `max_num_seqs * cache_tokens`.
    """

    def __init__(self, max_num_seqs: int, cache_tokens: int) -> None:
        self._max_num_seqs = max_num_seqs
        self._sequence_weight = cache_tokens
        self._turn_length = max(1, max_num_seqs // _TURNS)
        self._reserved_weight = max(1, max_num_seqs // _RESERVED_ONE_IN) * cache_tokens
        self._ranks: dict[RequestState, tuple[int, int, int]] = {}
        self._numbers = count()
        self._first: list[Sequence] | None = None

    def add(self, state: RequestState) -> None:
        request = state.request
        for earlier, sequence in zip([None, *state.sequences], state.sequences, strict=False):
            is_shared = earlier is not None and earlier.choice.has_prompt_of(sequence.choice)
            prompt_weight = 0 if is_shared else len(sequence.choice.prompt) * self._max_num_seqs
            sequence.weight = max(self._sequence_weight, prompt_weight)
        is_large = sum(each.weight for each in state.sequences) > self._turn_length * self._sequence_weight
        state.traffic_class = (request.tenant, request.priority, is_large)
        self._rank(state, _RESUMED if request.is_resumed else _NEW)

    def note_started(self, state: RequestState) -> None:
        """Once it has started, no later arrival of its priority goes before it."""
        if state in self._ranks and self._ranks[state][1] != _STARTED:
            self._rank(state, _STARTED)

    def note_ended(self, state: RequestState) -> None:
        """Call it whenever one of its sequences has ended."""
        self._first = None
        if not state.live:
            self._ranks.pop(state, None)

    def first(self) -> list[Sequence]:
        """The first `max_num_seqs` sequences."""
        if self._first is None:
            by_tenant: dict[str, list[RequestState]] = {}
            for state in self._ranks:
                by_tenant.setdefault(state.request.tenant, []).append(state)
            orders = [_with_weight_before(self._of_tenant(states)) for states in by_tenant.values()]
            merged = heapq.merge(*orders, key=itemgetter(0))
            self._first = [sequence for _, sequence in islice(merged, self._max_num_seqs)]
        return self._first

    def _rank(self, state: RequestState, standing: int) -> None:
        self._ranks[state] = (state.request.priority, standing, next(self._numbers))
        self._first = None

    def _of_tenant(self, by_arrival: list[RequestState]) -> Iterator[Sequence]:
        ranked = sorted(by_arrival, key=self._ranks.__getitem__)
        priorities = groupby(ranked, attrgetter("request.priority"))
        main = chain.from_iterable(self._in_turns(peers) for _, peers in priorities)
        classes: dict[object, list[RequestState]] = {state.traffic_class: [] for state in by_arrival}
        if len(classes) == 1:
            return main
        for state in ranked:
            classes[state.traffic_class].append(state)
        oldest = islice(classes.items(), _MOST_CLASSES)
        return self._with_reserve(main, {name: self._in_turns(states) for name, states in oldest})

    def _in_turns(self, states: Iterable[RequestState]) -> Iterator[Sequence]:
        going_on: deque[Iterator[Sequence]] = deque()
        first_round = (iter(state.live.values()) for state in states)
        while sequences := next(first_round, None) or (going_on.popleft() if going_on else None):
            turn = list(islice(sequences, self._turn_length))
            yield from turn
            if len(turn) == self._turn_length:
                going_on.append(sequences)

    def _with_reserve(
        self, main: Iterator[Sequence], classes: dict[object, Iterator[Sequence]]
    ) -> Iterator[Sequence]:
        """The second place, and every eighth after it, goes to the class that has had the least."""
        placed: set[Sequence] = set()
        served: Counter[object] = Counter()
        room = self._reserved_weight
        for place in count():
            sequence = None
            while place % _RESERVED_ONE_IN == 1 and classes and sequence is None:
                neediest = min(classes, key=served.__getitem__)
                sequence = next((each for each in classes[neediest] if each not in placed), None)
                if sequence is None or sequence.weight > room:
                    del classes[neediest]
                    sequence = None
                else:
                    room -= sequence.weight
            sequence = sequence or next((each for each in main if each not in placed), None)
            if sequence is None:
                return
            placed.add(sequence)
            served[sequence.state.traffic_class] += sequence.weight
            yield sequence


def _with_weight_before(sequences: Iterable[Sequence]) -> Iterator[tuple[int, Sequence]]:
    total = 0
    for sequence in sequences:
        yield total, sequence
        total += sequence.weight
