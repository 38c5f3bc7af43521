"""Deciding what each step computes. Integers only: no tensors, no clock and no I/O.

There is no prefill or decode phase. A plan spends one token budget on whichever sequences are behind,
by priority and then oldest first. When blocks run out the last of them is preempted, and later
computed again.

Workers run plans in order. So a block can be handed to a new owner while a plan that writes to it is
still in flight: the new owner's writes come later, and it reads nothing that it did not write.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count, groupby
from operator import attrgetter

from seriatim.cluster.engine.block_pool import BlockPool, root_key
from seriatim.cluster.engine.block_table import BlockTable
from seriatim.cluster.engine.request import EngineRequest
from seriatim.cluster.engine.sequence import Sequence
from seriatim.cluster.engine.trials import Trials
from seriatim.cluster.engine.waiting import Waiting
from seriatim.cluster.output.chunk import Chunk
from seriatim.workers.config import WorkerConfig
from seriatim.workers.plan import Admission, DraftCounts, Plan, PlanResult, Row, RowResult

# How many leading blocks a sequence can skip, and those of them that each of its tables then needs.
_Reuse = tuple[int, list[list[int]]]
_ON_TRIAL = -math.inf  # A priority that takes any other's seat and blocks.


@dataclass
class Progress:
    chunks: list[Chunk] = field(default_factory=list)
    finished: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Each choice's number of records.


@dataclass(slots=True)
class _Outline:
    budget: int
    shares: list[tuple[Sequence, int]] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    is_crowded: bool = False  # A running sequence lacked blocks, so a newcomer would only lose its own.


class Scheduler:
    def __init__(
        self, config: WorkerConfig, num_blocks: int, fingerprint: str, prefix_caching: bool = True
    ) -> None:
        self._config, self._fingerprint, self._prefix_caching = config, fingerprint, prefix_caching
        self.pool, self._windows = BlockPool(num_blocks), config.spec.table_windows
        self.waiting, self._trials = Waiting(), Trials()
        self.running: dict[int, Sequence] = {}  # By priority, then oldest first.
        self.in_flight: deque[Plan] = deque()
        self.num_preemptions, self.draft_counts = 0, DraftCounts()
        self._requests: dict[str, list[Sequence]] = {}
        self._free_seats = list(reversed(range(config.max_num_seqs)))
        self._sequence_numbers, self._plan_numbers = count(), count()

    def add(self, request: EngineRequest) -> None:
        request.check(self._config)
        if request.request_id in self._requests:
            raise ValueError(f"the request {request.request_id} is already running")
        if not any(choice.needs_model for choice in request.choices):
            raise ValueError("the request asks for no token and no logprob")
        root = root_key(self._fingerprint, request.cache_salt)
        sequences = [
            Sequence(next(self._sequence_numbers), request, i, root, self._config.block_size)
            for i in range(len(request.choices))
        ]
        self._requests[request.request_id] = sequences
        if request.is_suspect:
            self._trials.suspects[request.request_id] = sequences
        else:
            self._enqueue(sequences)

    @property
    def on_trial(self) -> str | None:
        """The request that has the workers to itself."""
        return self._trials.current[0].request.request_id if self._trials.current else None

    def requests_at_workers(self) -> set[str]:
        """Those with a seat, and those that have lost theirs since a plan that is still in flight."""
        numbers = {row.sequence for plan in self.in_flight for row in plan.rows} | self.running.keys()
        return {name for name, own in self._requests.items() if any(each.number in numbers for each in own)}

    def count_waiting(self, priority: float) -> int:
        """Those of that priority or a more urgent one, and all that wait for a trial."""
        suspects = (sequence for each in self._trials.suspects.values() for sequence in each)
        return self.waiting.count_ahead_of(priority) + sum(not sequence.ended for sequence in suspects)

    def abort(self, request_id: str) -> None:
        self._trials.suspects.pop(request_id, None)
        for sequence in self._requests.pop(request_id, ()):
            self._end(sequence)

    def stop_choice(self, request_id: str, index: int) -> Progress:
        progress = Progress()
        if request_id in self._requests:
            self._finish(self._requests[request_id][index], progress)
        return progress

    def preempt(self, sequence: Sequence) -> None:
        """Free a running sequence's seat and blocks, and put it at the head of the queue."""
        self._unseat(sequence)
        self.waiting.add(sequence)
        self.num_preemptions += 1

    def plan(self, max_passes: int = 1) -> Plan | None:
        """The next plan, or None if nothing can run until a result or a request arrives."""
        trials = self._trials
        if trials.current and trials.is_passed:
            self._set_priority(trials.current, trials.current[0].request.priority)
            trials.current = []
        if trials.is_due or (trials.suspects and not (trials.current or self.running or self.waiting)):
            if self.in_flight:
                return None
            trials.begin()
            self._set_priority(trials.current, _ON_TRIAL)
            self._enqueue(trials.current)

        outline = self._outline()
        if not outline.shares:
            return None
        # Further passes would hold back a first token, or a prompt's next chunk.
        speculation, longest = self._config.speculation, 0
        if any(sequence.num_planned < sequence.num_admitted_tokens for sequence, _ in outline.shares):
            max_passes = 1
        elif speculation and len(outline.shares) < self._config.max_draft_rows:
            longest = speculation.num_tokens
        rows = tuple(self._row(sequence, share, max_passes, longest) for sequence, share in outline.shares)
        self.in_flight.append(Plan(next(self._plan_numbers), tuple(outline.admissions), rows))
        trials.count_plan()
        return self.in_flight[-1]

    def commit(self, result: PlanResult) -> Progress:
        """Settle the oldest plan in flight."""
        plan = self.in_flight.popleft()
        if result.number != plan.number:
            raise RuntimeError(f"the result of plan {result.number} came when plan {plan.number} was due")
        progress, self.draft_counts = Progress(), result.drafts or self.draft_counts
        for row, outcome in zip(plan.rows, result.rows, strict=True):
            sequence = self.running.get(outcome.sequence)
            if sequence is None or sequence.epoch != outcome.epoch:
                continue  # It ended or was preempted after this plan was made.
            sequence.num_in_flight -= row.num_slots
            sequence.num_spare -= row.num_spare
            self._advance(sequence, outcome, progress)
        return progress

    def _enqueue(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not sequence.ended:
                self.waiting.add(sequence)

    def _set_priority(self, sequences: list[Sequence], priority: float) -> None:
        for sequence in sequences:
            sequence.priority = priority
            if self.waiting.discard(sequence):
                self.waiting.add(sequence)
        self._sort_running()

    def _sort_running(self) -> None:
        self.running = dict(sorted(self.running.items(), key=lambda item: item[1].priority))

    def _outline(self) -> _Outline:
        """Spend the budget on each priority in turn: its running sequences, then its waiting ones."""
        outline = _Outline(self._config.max_num_batched_tokens)
        for priority, peers in groupby(list(self.running.values()), attrgetter("priority")):
            self._admit_before(priority, outline)
            if self._trials.current and priority != _ON_TRIAL:
                return outline
            for sequence in peers:
                share = self._share(sequence, outline.budget) if sequence.seat is not None else 0
                if share and self._reserve_or_preempt(sequence, share, outline):
                    outline.shares.append((sequence, share))
                    outline.budget -= share
                elif share:
                    outline.budget = 0  # It waits for blocks, and would only take them back from a newcomer.
        self._admit_before(math.inf, outline)
        return outline

    def _admit_before(self, priority: float, outline: _Outline) -> None:
        """Seat the more urgent of those that wait. They take what they lack from the less urgent."""
        while outline.budget and not outline.is_crowded and (sequence := self.waiting.first()):
            if sequence.priority >= priority or (self._trials.current and sequence.priority != _ON_TRIAL):
                return
            while not (admission := self._admit(sequence, outline.budget)):
                last = next(reversed(self.running.values()), sequence)
                if last.priority <= sequence.priority:
                    return
                self.preempt(last)
            outline.admissions.append(admission)
            outline.shares.append((sequence, share := self._share(sequence, outline.budget)))
            outline.budget -= share

    def _share(self, sequence: Sequence, budget: int) -> int:
        """Its known tokens that no plan covers, or else the one that the worker will have sampled."""
        return min(max(len(sequence.tokens) - sequence.num_planned, 1), sequence.num_unplanned, budget)

    def _reserve(self, sequence: Sequence, num_slots: int) -> bool:
        end = min(sequence.num_planned + sequence.num_spare + num_slots, sequence.max_inputs)
        if missing := sum(table.missing(end) for table in sequence.tables):
            if missing > self.pool.num_free:
                return False
            for table in sequence.tables:
                table.extend(end)
        return True

    def _reserve_or_preempt(self, sequence: Sequence, num_slots: int, outline: _Outline) -> bool:
        while not self._reserve(sequence, num_slots):
            if sequence.num_spare:
                return False  # It may need less, once the drafts in flight are judged.
            last = next(reversed(self.running.values()))
            if last is sequence:
                return False  # It keeps its blocks, and waits for an older one to end or to take them.
            self.preempt(last)
            outline.is_crowded = True
        return True

    def _admit(self, sequence: Sequence, budget: int) -> Admission | None:
        """Seat it, if there are blocks for all of its known tokens.

        A windowed table takes only those of this plan, since later ones can reuse what it gives back.
        """
        if not self._free_seats:
            return None
        block_size = self._config.block_size
        tables = [BlockTable(self.pool, block_size, window) for window in self._windows]
        num_skipped, reused = max(
            self._cached(sequence, tables), self._borrowed(sequence), key=lambda r: r[0]
        )
        known, num_cached = len(sequence.tokens), num_skipped * block_size
        ends = [min(known, num_cached + budget) if table.window else known for table in tables]
        taken = sum(map(self.pool.count_unheld, reused))
        if taken + sum(-(-end // block_size) - num_skipped for end in ends) > self.pool.num_free:
            return None
        for table, blocks in zip(tables, reused, strict=True):
            table.start_from(num_skipped, blocks)
        for table, end in zip(tables, ends, strict=True):
            table.extend(end)
        self.waiting.discard(sequence)
        last = next(reversed(self.running.values()), sequence)
        self.running[sequence.number] = sequence
        if last.priority > sequence.priority:
            self._sort_running()
        return sequence.admit(self._free_seats.pop(), tables, num_cached)

    def _cached(self, sequence: Sequence, tables: list[BlockTable]) -> _Reuse:
        # The token before the next record must be computed, for its logits.
        reusable = (sequence.next_record - 1) // self._config.block_size if self._prefix_caching else 0
        keys = [sequence.block_key(index) for index in range(reusable)]
        for table in tables:  # The full one comes first: any part of its hit is a hit too.
            keys = keys[: table.longest_hit(keys)]
        return len(keys), [table.cached(keys) for table in tables]

    def _borrowed(self, sequence: Sequence) -> _Reuse:
        """The prompt's full blocks, from a running choice of the same prompt.

        They need not be computed yet. A plan admits only once it covers that priority's running prompts, and
        in a pass each layer stores all its keys and values before it reads any.
        """
        prompt = sequence.choice.prompt
        count = (min(sequence.next_record, len(prompt)) - 1) // self._config.block_size
        if count and len(sequence.request.choices) > 1:
            for twin in reversed(self.running.values()):
                if twin.request is sequence.request and twin.choice.has_prompt_of(sequence.choice):
                    lent = [blocks for table in twin.tables if (blocks := table.lend(count)) is not None]
                    if len(lent) == len(twin.tables):
                        return count, lent
        return 0, []

    def _row(self, sequence: Sequence, num_tokens: int, max_passes: int, longest_draft: int) -> Row:
        if sequence.seat is None:
            raise RuntimeError(f"sequence {sequence.number} was planned without a seat")
        passes = min(max_passes, sequence.num_unplanned - num_tokens + 1)
        if not self._reserve(sequence, num_tokens + passes - 1):
            passes = 1  # Running ahead is not worth a preemption.
        spare = passes * longest_draft
        if spare and not self._reserve(sequence, num_tokens + passes - 1 + spare):
            spare = 0
        new_blocks = tuple(map(BlockTable.take_unsent, sequence.tables))
        row = Row(sequence.seat, sequence.number, sequence.epoch, num_tokens, passes, new_blocks, spare)
        sequence.num_spare += spare
        sequence.num_in_flight += row.num_slots
        return row

    def _advance(self, sequence: Sequence, outcome: RowResult, progress: Progress) -> None:
        request, records, start = sequence.request, outcome.records, sequence.num_records
        num_scored = len(sequence.tokens) - sequence.next_record
        sequence.tokens += (record.token_id for record in records[num_scored:])
        sequence.num_records += len(records)
        sequence.num_computed = outcome.num_computed
        for table in sequence.tables:
            table.settle(sequence.num_computed, sequence.block_key if self._prefix_caching else None)
        if records:
            origin = (sequence.num_cached_tokens, self._fingerprint)
            progress.chunks.append(
                Chunk(request.request_id, request.attempt, sequence.index, start, records, *origin)
            )
            if records[-1].is_last:
                self._finish(sequence, progress)

    def _finish(self, sequence: Sequence, progress: Progress) -> None:
        self._end(sequence)
        request_id = sequence.request.request_id
        if all(sibling.ended for sibling in self._requests[request_id]):
            self._trials.suspects.pop(request_id, None)
            progress.finished[request_id] = tuple(s.num_records for s in self._requests.pop(request_id))

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self.waiting.discard(sequence)
        self._unseat(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        if sequence.seat is not None:
            del self.running[sequence.number]
            self._free_seats.append(sequence.seat)
            for table in sequence.tables:
                table.release()
            sequence.seat, sequence.tables = None, []
