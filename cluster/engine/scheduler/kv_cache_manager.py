"""Gives sequences their KV blocks and recurrent states, and finds what they can take over from others."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from seriatim.cluster.engine.scheduler.block_pool import BlockPool
from seriatim.cluster.engine.scheduler.block_table import BlockTable
from seriatim.cluster.engine.scheduler.sequence import Sequence
from seriatim.workers.config.worker import WorkerConfig


class Reuse(NamedTuple):
    """How many leading blocks a sequence can skip, and those of them that each of its tables then needs."""

    num_blocks: int
    blocks: list[list[int]]
    # With recurrent layers: the snapshot of the state at that point, and how many blocks only lacked one.
    snapshot: int | None = None
    num_known: int = 0


class KVCacheManager:
    """The block pool, and the prefix cache over it.

    A recurrent layer cannot go on from just any block. So a sequence leaves a snapshot of its state at the
    last block of its prompt, and where its prompt parted from a cached one. A hit ends at a snapshot.
    """

    def __init__(self, config: WorkerConfig, num_blocks: int, prefix_caching: bool) -> None:
        self._block_size = config.block_size
        self._windows = config.spec.table_windows
        self._prefix_caching = prefix_caching
        self._snapshot_slots = config.state_slots(num_blocks).snapshots
        self.pool = BlockPool(num_blocks)
        self.snapshots = BlockPool(len(self._snapshot_slots))

    def new_tables(self) -> list[BlockTable]:
        return [BlockTable(self.pool, self._block_size, window, i) for i, window in enumerate(self._windows)]

    def reusable(
        self, sequence: Sequence, running: Collection[Sequence], shares: Mapping[Sequence, int]
    ) -> Reuse:
        """`shares` are the tokens that the plan in the making has given out so far."""
        cached = self._cached(sequence)
        if self._snapshot_slots:
            return cached
        return max(cached, self._borrowed(sequence, running, shares), key=lambda each: each.num_blocks)

    def count_missing(self, sequence: Sequence, reuse: Reuse, budget: int) -> int:
        """How many more free blocks it would take to start it."""
        num_new = sum(
            -(-end // self._block_size) - reuse.num_blocks for end in self._ends(sequence, reuse, budget)
        )
        return sum(map(self.pool.count_unheld, reuse.blocks)) + num_new - self.pool.num_free

    def start(self, sequence: Sequence, reuse: Reuse, budget: int) -> None:
        sequence.tables = self.new_tables()
        for table, blocks in zip(sequence.tables, reuse.blocks, strict=True):
            table.start_from(reuse.num_blocks, blocks)
        for table, end in zip(sequence.tables, self._ends(sequence, reuse, budget), strict=True):
            table.extend(end)
        if reuse.snapshot is not None:
            self.snapshots.hold([reuse.snapshot])
            sequence.snapshots[reuse.num_blocks] = reuse.snapshot
        last = (len(sequence.tokens) - 1) // self._block_size
        for count in dict.fromkeys((last, reuse.num_known)) if self._prefix_caching else ():
            if count > reuse.num_blocks and self.snapshots.num_free:
                (sequence.snapshots[count],) = self.snapshots.allocate(1)

    def state_slots(self, sequence: Sequence) -> dict[int, int]:
        """The workers' slot for each of its snapshots, by how many tokens that covers."""
        return {
            count * self._block_size: self._snapshot_slots[each - 1]
            for count, each in sequence.snapshots.items()
        }

    def reserve(self, sequence: Sequence, num_positions: int) -> bool:
        if missing := sum(table.missing(num_positions) for table in sequence.tables):
            if missing > self.pool.num_free:
                return False
            for table in sequence.tables:
                table.extend(num_positions)
        return True

    def commit(self, sequence: Sequence) -> None:
        """Offer what it has now computed for reuse."""
        for table in sequence.tables:
            table.settle(sequence.num_computed, sequence.block_key if self._prefix_caching else None)
        for count in [
            each for each in sequence.snapshots if each * self._block_size <= sequence.num_computed
        ]:
            snapshot = sequence.snapshots.pop(count)
            self.snapshots.publish(snapshot, sequence.block_key(count - 1))
            self.snapshots.release([snapshot])

    def release(self, sequence: Sequence) -> None:
        for table in sequence.tables:
            table.release()
        self.snapshots.release(list(sequence.snapshots.values()))
        sequence.tables = []
        sequence.snapshots = {}

    def count_victims(self, num_blocks: int, reuse: Reuse, candidates: Iterable[Sequence]) -> int:
        """How many of these have to go to free so many blocks beside the reused, or 0 if all would not do."""
        reused = set(chain(*reuse.blocks))
        releases: Counter[int] = Counter()
        for num_victims, victim in enumerate(candidates, 1):
            for block in chain.from_iterable(table.held for table in victim.tables):
                releases[block] += 1
                num_blocks -= releases[block] == self.pool.count_holders(block) and block not in reused
            if num_blocks <= 0:
                return num_victims
        return 0

    def _ends(self, sequence: Sequence, reuse: Reuse, budget: int) -> list[int]:
        """A windowed table takes only this plan's blocks, since later plans can reuse what it gives back."""
        known = len(sequence.tokens)
        return [
            min(known, reuse.num_blocks * self._block_size + budget) if each else known
            for each in self._windows
        ]

    def _cached(self, sequence: Sequence) -> Reuse:
        # The token before the next record must be computed, for its logits.
        reusable = (sequence.next_record - 1) // self._block_size if self._prefix_caching else 0
        keys = [sequence.block_key(index) for index in range(reusable)]
        tables = self.new_tables()
        num_before = None
        while len(keys) != num_before:  # Part of a windowed table's hit need not be a hit.
            num_before = len(keys)
            for table in tables:
                keys = keys[: table.longest_hit(keys)]
            if not any(self._windows[:-1]):
                break
        num_known = len(keys)
        while self._snapshot_slots and keys and self.snapshots.find(keys[-1]) is None:
            keys.pop()
        snapshot = self.snapshots.find(keys[-1]) if keys else None
        return Reuse(len(keys), [table.cached(keys) for table in tables], snapshot, num_known)

    def _borrowed(
        self, sequence: Sequence, running: Collection[Sequence], shares: Mapping[Sequence, int]
    ) -> Reuse:
        """The prompt's full blocks, from a running choice of the same prompt.

        They need only be planned, if only in this plan's `shares`, since in a pass each layer stores all its
        keys and values before it reads any.
        """
        count = (min(sequence.next_record, len(sequence.choice.prompt)) - 1) // self._block_size
        for twin in reversed(list(running)) if count and sequence.state.num_running else ():
            is_twin = twin.state is sequence.state and twin.choice.has_prompt_of(sequence.choice)
            if is_twin and twin.num_planned + shares.get(twin, 0) >= count * self._block_size:
                lent = [blocks for table in twin.tables if (blocks := table.lend(count)) is not None]
                if len(lent) == len(twin.tables):
                    return Reuse(count, lent)
        return Reuse(0, [])
