"""Deciding what each step computes. Integers only: no tensors, no clock and no I/O.

There is no prefill or decode phase. A plan spends one token budget on whichever sequences are behind, in the
order of `FairShare`. A sequence that lacks room in the batch or blocks takes them from the last in that
order, which is preempted and later computed again.

Workers run plans in order. So a block can be handed to a new owner while a plan that writes to it is
still in flight: the new owner's writes come later, and it reads nothing that it did not write.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice

from seriatim.cluster.engine.scheduler.adapter_slots import AdapterSlots
from seriatim.cluster.engine.scheduler.block_pool import BlockPool, root_key
from seriatim.cluster.engine.scheduler.block_table import BlockTable
from seriatim.cluster.engine.scheduler.fair_share import FairShare
from seriatim.cluster.engine.scheduler.kv_cache_manager import KVCacheManager
from seriatim.cluster.engine.scheduler.quarantine import Quarantine
from seriatim.cluster.engine.scheduler.sequence import RequestState, Sequence
from seriatim.cluster.engine.scheduler.token_budget import divide
from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.request import EngineRequest
from seriatim.cluster.protocol.state import FIRST_VERSION, Version
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.scheduler_output import (
    DraftCounts,
    ModelRunnerOutput,
    NewSequenceData,
    ScheduledSequence,
    SchedulerOutput,
    SequenceOutput,
    TokenRecord,
)

_ABORTED = (TokenRecord(-1, failure="aborted"),)


@dataclass
class Progress:
    """What one step made: chunks to send, and requests that have finished."""

    chunks: list[Chunk] = field(default_factory=list)
    finished: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Each choice's number of records.


@dataclass(slots=True)
class _Outline:
    """A plan while it is being made."""

    budget: int
    later: deque[Sequence]  # The running sequences that have yet to be visited. Only they can be preempted.
    num_decodes: int  # How many more it may take. A pipeline's plans in flight each take a share.
    shares: dict[Sequence, int] = field(default_factory=dict)
    behind: set[RequestState] = field(default_factory=set)  # The plan leaves a prompt of theirs unfinished.
    blocked: set[object] = field(default_factory=set)  # Traffic classes whose next sequence lacks blocks.
    new_seqs: list[NewSequenceData] = field(default_factory=list)
    is_crowded: bool = False  # A running sequence lacked blocks, so a newcomer would only lose its own.


class Scheduler:
    """Decides which tokens of which sequences each step computes, and in which blocks."""

    def __init__(
        self, config: WorkerConfig, num_blocks: int, fingerprint: str, prefix_caching: bool = True
    ) -> None:
        self._config = config = replace(
            config, max_num_seqs=len(config.state_slots(num_blocks).running) or config.max_num_seqs
        )
        self.version = FIRST_VERSION
        self._fingerprint = fingerprint
        self._prefix_caching = prefix_caching
        self._cache = KVCacheManager(config, num_blocks, prefix_caching)
        self._adapters = AdapterSlots(config.lora.num_slots if config.lora else 0)
        self._fair_share = FairShare(config.max_num_seqs, num_blocks * config.block_size)
        self._quarantine = Quarantine()
        self.running: dict[int, Sequence] = {}
        self.num_waiting = 0
        self.in_flight: deque[SchedulerOutput] = deque()
        self.num_preemptions = 0
        self.draft_counts = DraftCounts()
        self._requests: dict[str, RequestState] = {}
        self._free_indices = list(reversed(range(config.max_num_seqs)))
        self._sequence_numbers = count()
        self._plan_numbers = count()

    def add(self, request: EngineRequest) -> None:
        request.check(self._config)
        if request.request_id in self._requests:
            raise ValueError(f"the request {request.request_id} is already running")
        if not any(choice.needs_model for choice in request.choices):
            raise ValueError("the request asks for no token and no logprob")
        state = RequestState(request, self._sequence_numbers, self._root_key(request), self._config)
        self._requests[request.request_id] = state
        self.num_waiting += len(state.live)
        if request.is_suspect:
            self._quarantine.suspects[request.request_id] = state.sequences
        else:
            self._fair_share.add(state)

    def _root_key(self, request: EngineRequest) -> bytes:
        return root_key(self._fingerprint, request.tenant, request.cache_salt, request.adapter_key)

    def reset_cache(self, fingerprint: str, version: Version) -> None:
        """Forget every block, with no plan in flight.

        Running sequences are computed again from their tokens.
        """
        for sequence in list(self.running.values()):
            self._release(sequence)
        self._fingerprint = fingerprint
        self.version = version
        self._cache = KVCacheManager(self._config, self.pool.num_blocks, self._prefix_caching)
        for state in self._requests.values():
            root = self._root_key(state.request)
            for sequence in state.sequences:
                sequence.rekey(root)

    def abort_all(self) -> Progress:
        """End every choice where it stands, with no plan in flight."""
        progress = Progress()
        for sequence in [each for state in self._requests.values() for each in state.live.values()]:
            self._report(sequence, _ABORTED, progress)
        return progress

    @property
    def pool(self) -> BlockPool:
        return self._cache.pool

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @property
    def quarantined(self) -> str | None:
        """The request that has the workers to itself."""
        return self._quarantine.current[0].request.request_id if self._quarantine.current else None

    def requests_at_workers(self) -> set[str]:
        """Those that are running, and those that were preempted since a plan that is still in flight."""
        numbers = {row.sequence for plan in self.in_flight for row in plan.rows} | self.running.keys()
        return {
            name
            for name, own in self._requests.items()
            if any(each.number in numbers for each in own.sequences)
        }

    def adapters_in_use(self) -> set[str]:
        """By its requests, and by the plans in flight."""
        planned = (each.adapter[1] for plan in self.in_flight for each in plan.new_seqs if each.adapter)
        return {*planned, *filter(None, (state.request.adapter_key for state in self._requests.values()))}

    def count_waiting(self, request_id: str) -> int | None:
        """A request's sequences that are not running, or None if it is not here."""
        return self._requests[request_id].num_waiting if request_id in self._requests else None

    def abort(self, request_id: str) -> None:
        self._quarantine.suspects.pop(request_id, None)
        if state := self._requests.pop(request_id, None):
            for sequence in state.sequences:
                self._end(sequence)

    def stop_choice(self, request_id: str, index: int) -> Progress:
        progress = Progress()
        if request_id in self._requests:
            self._finish(self._requests[request_id].sequences[index], progress)
        return progress

    def preempt(self, sequence: Sequence) -> None:
        """Free a running sequence's index and blocks. It keeps its place in the order."""
        self._release(sequence)
        self.num_preemptions += 1

    def schedule(self, max_passes: int = 1) -> SchedulerOutput | None:
        """The next plan, or None if nothing can run until a result or a request arrives."""
        quarantine = self._quarantine
        if quarantine.current and quarantine.is_passed:
            self._end_quarantine(quarantine.current[0].state)
            quarantine.current = []
        if quarantine.is_due or (
            quarantine.suspects and not (quarantine.current or self._fair_share.first())
        ):
            if self.in_flight:
                return None
            quarantine.begin()

        outline = self._outline()
        if not outline.shares:
            return None
        # Further passes would hold back a first token, or a prompt's next chunk.
        speculation = self._config.speculation
        longest = 0
        if self._config.num_stages > 1 or any(
            each.num_planned < each.num_admitted_tokens for each in outline.shares
        ):
            max_passes = 1
        elif speculation and len(outline.shares) < self._config.max_draft_rows:
            longest = speculation.num_tokens
        rows = tuple(
            self._row(sequence, share, max_passes, longest) for sequence, share in outline.shares.items()
        )
        self.in_flight.append(SchedulerOutput(next(self._plan_numbers), tuple(outline.new_seqs), rows))
        quarantine.count_plan()
        return self.in_flight[-1]

    def update_from_output(self, result: ModelRunnerOutput) -> Progress:
        """Settle the oldest plan in flight."""
        plan = self.in_flight.popleft()
        if result.number != plan.number:
            raise RuntimeError(f"the result of plan {result.number} came when plan {plan.number} was due")
        progress = Progress()
        self.draft_counts = result.drafts or self.draft_counts
        for row, outcome in zip(plan.rows, result.rows, strict=True):
            sequence = self.running.get(outcome.sequence)
            if sequence is None or sequence.epoch != outcome.epoch:
                continue  # It ended or was preempted after this plan was made.
            sequence.num_in_flight -= row.num_slots
            sequence.num_spare -= row.num_spare
            self._advance(sequence, outcome, progress)
        return progress

    def _end_quarantine(self, state: RequestState) -> None:
        if state.live:
            self._fair_share.add(state)
            self._fair_share.note_started(state)

    def _outline(self) -> _Outline:
        """Visit the sequences in order. Each may take any of the budget that is not kept for a later one."""
        if self._quarantine.current:
            first = list(islice(self._quarantine.current[0].state.live.values(), self._config.max_num_seqs))
        else:
            first = self._fair_share.first()
        if self._config.lora:
            first = self._with_adapter_slots(first)
        chosen = set(first)
        rest = [each for each in self.running.values() if each not in chosen]
        later = deque(each for each in chain(first, rest) if each.seq_index is not None)
        outline = _Outline(
            self._config.max_num_batched_tokens, later, -(-len(later) // self._config.num_stages)
        )
        order = first if self._quarantine.current else first + rest

        kept = divide(outline.budget, self._wants(order))
        num_kept = sum(kept.values())
        for sequence in order:
            num_kept -= kept.get(sequence, 0)
            if sequence.seq_index is not None:
                self._continue(later.popleft(), outline.budget - num_kept, outline)
            elif sequence in chosen:
                self._start(sequence, outline.budget - num_kept, outline)
        if outline.behind:
            self._spend_the_rest(order, outline)
        return outline

    def _with_adapter_slots(self, order: list[Sequence]) -> list[Sequence]:
        """Less those that wait for their adapter's turn."""
        waiting = {
            each: key for each in order if each.seq_index is None and (key := each.request.adapter_key)
        }
        ready = self._adapters.arrange(waiting.values())
        if self._quarantine.current and not ready.issuperset(waiting.values()):
            # Those that have the slots do not run during a quarantine, so they would never give one up.
            for sequence in [each for each in self.running.values() if each.request.adapter]:
                self.preempt(sequence)
            ready = self._adapters.arrange(waiting.values())
        return [each for each in order if each not in waiting or waiting[each] in ready]

    def _wants(self, order: list[Sequence]) -> dict[Sequence, int]:
        """Tokens, for every decode and for each request's first prompt that is still to be computed."""
        wants: dict[Sequence, int] = {}
        behind: set[RequestState] = set()
        for sequence in order:
            is_waiting = sequence.seq_index is None
            if not is_waiting and sequence.num_wanted <= 1:
                wants[sequence] = sequence.num_wanted
            elif sequence.state not in behind:
                behind.add(sequence.state)
                wants[sequence] = self._estimate_uncached(sequence) if is_waiting else sequence.num_wanted
        return wants

    def _estimate_uncached(self, sequence: Sequence) -> int:
        if sequence.num_uncached is None:
            num_skipped = self._cache.reusable(sequence, self.running.values(), {}).num_blocks
            num_inputs = min(len(sequence.tokens), sequence.max_inputs)
            sequence.num_uncached = num_inputs - num_skipped * self._config.block_size
        return sequence.num_uncached

    def _continue(self, sequence: Sequence, budget: int, outline: _Outline) -> None:
        if sequence.num_wanted == 1:
            if not outline.num_decodes:
                return
            outline.num_decodes -= 1
        share = min(sequence.num_wanted, budget)
        if share and not self._reserve_or_preempt(sequence, share, outline):
            outline.is_crowded = True
            share = 0
        self._give(sequence, share, outline)

    def _start(self, sequence: Sequence, budget: int, outline: _Outline) -> None:
        """A request's prompts are computed one after another, so that its choices can share each."""
        state = sequence.state
        if outline.is_crowded or state in outline.behind or state.traffic_class in outline.blocked:
            return
        if not budget or self._awaits_snapshot(sequence):
            outline.behind.add(state)
        elif new_seq := self._admit(sequence, budget, outline):
            outline.new_seqs.append(new_seq)
            self._give(sequence, min(sequence.num_wanted, budget), outline)
        else:
            outline.blocked.add(state.traffic_class)

    def _awaits_snapshot(self, sequence: Sequence) -> bool:
        """A recurrent state cannot be borrowed in the plan that computes it, as blocks can."""
        if not (self._cache.snapshots.num_blocks and sequence.state.num_running):
            return False
        twins = (each for each in self.running.values() if each.choice.has_prompt_of(sequence.choice))
        return any(
            count * self._config.block_size > twin.num_computed for twin in twins for count in twin.snapshots
        )

    def _give(self, sequence: Sequence, share: int, outline: _Outline) -> None:
        if share:
            outline.shares[sequence] = share
            outline.budget -= share
        if share < sequence.num_wanted:
            outline.behind.add(sequence.state)

    def _spend_the_rest(self, order: list[Sequence], outline: _Outline) -> None:
        """What was kept for a sequence that could not use it goes to those that run."""
        for sequence in order:
            if outline.budget and sequence.seq_index is not None:
                share = outline.shares.get(sequence, 0)
                more = min(sequence.num_wanted - share, outline.budget)
                if more and self._reserve(sequence, share + more):
                    outline.shares[sequence] = share + more
                    outline.budget -= more

    def _reserve(self, sequence: Sequence, num_slots: int) -> bool:
        end = min(sequence.num_planned + sequence.num_spare + num_slots, sequence.max_inputs)
        return self._cache.reserve(sequence, end)

    def _reserve_or_preempt(self, sequence: Sequence, num_slots: int, outline: _Outline) -> bool:
        while not self._reserve(sequence, num_slots):
            if sequence.num_spare:
                return False  # It may need less, once the drafts in flight are judged.
            if not outline.later:
                return False  # It keeps its blocks, and waits for an earlier one to end or to take them.
            self.preempt(outline.later.pop())
            outline.is_crowded = True
        return True

    def _admit(self, sequence: Sequence, budget: int, outline: _Outline) -> NewSequenceData | None:
        """Start it, if there are blocks for all of its known tokens, or later sequences hold them."""
        cache = self._cache
        while True:
            reuse = cache.reusable(sequence, self.running.values(), outline.shares)
            num_missing = cache.count_missing(sequence, reuse, budget)
            if num_missing <= 0 and self._free_indices:
                break
            if not (num_victims := cache.count_victims(num_missing, reuse, reversed(outline.later))):
                return None
            for _ in range(num_victims):
                self.preempt(outline.later.pop())
        cache.start(sequence, reuse, budget)
        self.running[sequence.number] = sequence
        self.num_waiting -= 1
        sequence.state.num_running += 1
        self._fair_share.note_started(sequence.state)
        key = sequence.request.adapter_key
        adapter = (self._adapters.take(key), key) if key else None
        num_cached = reuse.num_blocks * self._config.block_size
        return sequence.admit(self._free_indices.pop(), num_cached, adapter, cache.state_slots(sequence))

    def _row(
        self, sequence: Sequence, num_tokens: int, max_passes: int, longest_draft: int
    ) -> ScheduledSequence:
        if sequence.seq_index is None:
            raise RuntimeError(f"sequence {sequence.number} was scheduled without an index")
        passes = min(max_passes, sequence.num_unplanned - num_tokens + 1)
        if not self._reserve(sequence, num_tokens + passes - 1):
            passes = 1  # Running ahead is not worth a preemption.
        spare = passes * longest_draft
        if spare and not self._reserve(sequence, num_tokens + passes - 1 + spare):
            spare = 0
        new_blocks = tuple(map(BlockTable.take_unsent, sequence.tables))
        last_token = sequence.tokens[-1] if self._config.num_stages > 1 else None
        row = ScheduledSequence(
            sequence.seq_index,
            sequence.number,
            sequence.epoch,
            num_tokens,
            passes,
            new_blocks,
            spare,
            last_token,
        )
        sequence.num_spare += spare
        sequence.num_in_flight += row.num_slots
        return row

    def _advance(self, sequence: Sequence, outcome: SequenceOutput, progress: Progress) -> None:
        num_scored = len(sequence.tokens) - sequence.next_record
        sequence.tokens += (record.token_id for record in outcome.records[num_scored:])
        sequence.num_computed = outcome.num_computed
        self._cache.commit(sequence)
        if outcome.records:
            self._report(sequence, outcome.records, progress)

    def _report(self, sequence: Sequence, records: tuple[TokenRecord, ...], progress: Progress) -> None:
        request = sequence.request
        place = (request.request_id, request.attempt, sequence.index, sequence.num_records)
        progress.chunks.append(
            Chunk(*place, records, sequence.num_cached_tokens, self._fingerprint, None, self.version)
        )
        sequence.num_records += len(records)
        if records[-1].is_last:
            self._finish(sequence, progress)

    def _finish(self, sequence: Sequence, progress: Progress) -> None:
        self._end(sequence)
        request_id = sequence.request.request_id
        if not sequence.state.live:
            self._quarantine.suspects.pop(request_id, None)
            siblings = self._requests.pop(request_id).sequences
            progress.finished[request_id] = tuple(sibling.num_records for sibling in siblings)

    def _end(self, sequence: Sequence) -> None:
        if not sequence.ended:
            sequence.ended = True
            self._release(sequence)
            self.num_waiting -= 1
            del sequence.state.live[sequence.index]
            self._fair_share.note_ended(sequence.state)

    def _release(self, sequence: Sequence) -> None:
        if sequence.seq_index is not None:
            del self.running[sequence.number]
            self.num_waiting += 1
            sequence.state.num_running -= 1
            self._free_indices.append(sequence.seq_index)
            self._cache.release(sequence)
            if key := sequence.request.adapter_key:
                self._adapters.release(key)
            sequence.seq_index = None
