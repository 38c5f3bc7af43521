"""Deciding what each step computes. Integers only: no tensors, no clock and no I/O.

There is no prefill or decode phase. A plan spends one token budget on whichever sequences are behind,
oldest first, and when blocks run out the youngest is preempted and later computed again.

Workers run plans in order. So a block can be handed to a new owner while a plan that writes to it is
still in flight: the new owner's writes come later, and it reads nothing that it did not write.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import count

from seriatim.cluster.engine.block_pool import BlockPool, root_key
from seriatim.cluster.engine.block_table import BlockTable
from seriatim.cluster.engine.request import EngineRequest
from seriatim.cluster.engine.sequence import Sequence
from seriatim.cluster.output.chunk import Chunk
from seriatim.workers.config import WorkerConfig
from seriatim.workers.plan import Admission, Plan, PlanResult, Row, RowResult

# How many leading blocks a sequence can skip, and those of them that each of its tables then needs.
_Reuse = tuple[int, list[list[int]]]


@dataclass
class Progress:
    chunks: list[Chunk] = field(default_factory=list)
    finished: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Each choice's number of records.


class Scheduler:
    def __init__(
        self, config: WorkerConfig, num_blocks: int, fingerprint: str, prefix_caching: bool = True
    ) -> None:
        self._config, self._fingerprint, self._prefix_caching = config, fingerprint, prefix_caching
        self.pool, self._windows = BlockPool(num_blocks), config.spec.table_windows
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # Oldest first.
        self.in_flight: deque[Plan] = deque()
        self.num_preemptions = 0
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
        self.waiting.update((sequence.number, sequence) for sequence in sequences if not sequence.ended)

    def abort(self, request_id: str) -> None:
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
        self.waiting[sequence.number] = sequence
        self.waiting.move_to_end(sequence.number, last=False)
        self.num_preemptions += 1

    def plan(self, max_passes: int = 1) -> Plan | None:
        """The next plan, or None if nothing can run until a result or a request arrives."""
        budget, preemptions = self._config.max_num_batched_tokens, self.num_preemptions
        shares: list[tuple[Sequence, int]] = []
        for sequence in list(self.running.values()):
            share = self._share(sequence, budget) if sequence.number in self.running else 0
            if share and self._reserve_or_preempt(sequence, share):
                shares.append((sequence, share))
                budget -= share
            elif share:
                budget = 0  # It waits for blocks, and would only take them back from a newcomer.

        admissions: list[Admission] = []
        while budget and self.num_preemptions == preemptions and (admission := self._admit_next(budget)):
            sequence = self.running[admission.sequence]
            admissions.append(admission)
            shares.append((sequence, share := self._share(sequence, budget)))
            budget -= share
        if not shares:
            return None

        # Further passes would hold back a first token, or a prompt's next chunk.
        if any(sequence.num_planned < sequence.num_admitted_tokens for sequence, _ in shares):
            max_passes = 1
        rows = tuple(self._row(sequence, share, max_passes) for sequence, share in shares)
        self.in_flight.append(Plan(next(self._plan_numbers), tuple(admissions), rows))
        return self.in_flight[-1]

    def commit(self, result: PlanResult) -> Progress:
        """Settle the oldest plan in flight."""
        plan = self.in_flight.popleft()
        if result.number != plan.number:
            raise RuntimeError(f"the result of plan {result.number} came when plan {plan.number} was due")
        progress = Progress()
        for row, outcome in zip(plan.rows, result.rows, strict=True):
            sequence = self.running.get(outcome.sequence)
            if sequence is None or sequence.epoch != outcome.epoch:
                continue  # It ended or was preempted after this plan was made.
            sequence.num_in_flight -= row.num_slots
            self._advance(sequence, outcome, progress)
        return progress

    def _share(self, sequence: Sequence, budget: int) -> int:
        """Its known tokens that no plan covers, or else the one that the worker will have sampled."""
        return min(max(len(sequence.tokens) - sequence.num_planned, 1), sequence.num_unplanned, budget)

    def _reserve(self, sequence: Sequence, num_slots: int) -> bool:
        end = sequence.num_planned + num_slots
        if missing := sum(table.missing(end) for table in sequence.tables):
            if missing > self.pool.num_free:
                return False
            for table in sequence.tables:
                table.extend(end)
        return True

    def _reserve_or_preempt(self, sequence: Sequence, num_slots: int) -> bool:
        while not self._reserve(sequence, num_slots):
            youngest = next(reversed(self.running.values()))
            if youngest is sequence:
                return False  # It keeps its blocks, and waits for an older one to end or to take them.
            self.preempt(youngest)
        return True

    def _admit_next(self, budget: int) -> Admission | None:
        """Seat the head of the queue, if there are blocks for all of its known tokens.

        A windowed table takes only those of this plan, since later ones can reuse what it gives back.
        """
        if not self.waiting or not self._free_seats:
            return None
        sequence, block_size = next(iter(self.waiting.values())), self._config.block_size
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
        self.running[sequence.number] = self.waiting.pop(sequence.number)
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

        They need not be computed yet. A plan admits only once it covers every running prompt, and in a pass
        each layer stores all its keys and values before it reads any.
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

    def _row(self, sequence: Sequence, num_tokens: int, max_passes: int) -> Row:
        if sequence.seat is None:
            raise RuntimeError(f"sequence {sequence.number} was planned without a seat")
        passes = min(max_passes, sequence.num_unplanned - num_tokens + 1)
        if not self._reserve(sequence, num_tokens + passes - 1):
            passes = 1  # Running ahead is not worth a preemption.
        new_blocks = tuple(map(BlockTable.take_unsent, sequence.tables))
        row = Row(sequence.seat, sequence.number, sequence.epoch, num_tokens, passes, new_blocks)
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
            progress.finished[request_id] = tuple(s.num_records for s in self._requests.pop(request_id))

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self.waiting.pop(sequence.number, None)
        self._unseat(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        if sequence.seat is not None:
            del self.running[sequence.number]
            self._free_seats.append(sequence.seat)
            for table in sequence.tables:
                table.release()
            sequence.seat, sequence.tables = None, []
