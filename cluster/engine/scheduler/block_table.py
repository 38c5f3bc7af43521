"""One sequence's KV blocks for one kind of layer."""

from collections.abc import Callable, Sequence

from seriatim.cluster.engine.scheduler.block_pool import BlockPool
from seriatim.workers.protocol.scheduler_output import NULL_BLOCK


class BlockTable:
    """One sequence's blocks, by position.

    Entry i holds positions from i * block_size. With a window, the leading entries are given back.
    """

    def __init__(self, pool: BlockPool, block_size: int, window: int | None, index: int) -> None:
        self._pool = pool
        self._block_size = block_size
        self.window = window
        self._tag = bytes([index])  # The same tokens make another block for other layers.
        self._blocks: list[int] = []
        self._first_held = self._num_sent = self._num_published = 0

    def _first_needed(self, position: int) -> int:
        """The first entry that the token at this position, or any later one, can read."""
        return max(0, position - self.window + 1) // self._block_size if self.window else 0

    def longest_hit(self, keys: Sequence[bytes]) -> int:
        """How many leading blocks can be skipped, because all that the next token reads is cached."""
        hit = 0
        last_miss = -1
        for index, key in enumerate(keys):
            if self._pool.find(key + self._tag) is None:
                if not self.window:
                    break
                last_miss = index
            if last_miss < self._first_needed((index + 1) * self._block_size):
                hit = index + 1
        return hit

    def cached(self, keys: Sequence[bytes]) -> list[int]:
        """The blocks that a hit of exactly these keys needs."""
        needed = keys[self._first_needed(len(keys) * self._block_size) :]
        return [block for key in needed if (block := self._pool.find(key + self._tag)) is not None]

    def lend(self, count: int) -> list[int] | None:
        """The same for a twin that skips `count` blocks, unless the window has left some of them."""
        first = self._first_needed(count * self._block_size)
        return self._blocks[first:count] if first >= self._first_held else None

    def start_from(self, count: int, blocks: list[int]) -> None:
        """Skip `count` blocks, of which these are the last."""
        self._pool.hold(blocks)
        self._first_held = count - len(blocks)
        self._num_published = count
        self._blocks = [NULL_BLOCK] * self._first_held + blocks

    def missing(self, num_positions: int) -> int:
        return max(0, -(-num_positions // self._block_size) - len(self._blocks))

    def extend(self, num_positions: int) -> None:
        if missing := self.missing(num_positions):
            self._blocks += self._pool.allocate(missing)

    def take_unsent(self) -> tuple[int, ...]:
        unsent = tuple(self._blocks[self._num_sent :])
        self._num_sent = len(self._blocks)
        return unsent

    def settle(self, num_computed: int, key_of: Callable[[int], bytes] | None) -> None:
        """Offer the blocks that are now full for reuse, and give back those that the window has left."""
        while key_of and self._num_published < num_computed // self._block_size:
            self._pool.publish(self._blocks[self._num_published], key_of(self._num_published) + self._tag)
            self._num_published += 1
        if (first := self._first_needed(num_computed)) > self._first_held:
            self._pool.release(self._blocks[self._first_held : first])
            self._first_held = first

    @property
    def held(self) -> list[int]:
        return self._blocks[self._first_held :]

    def release(self) -> None:
        self._pool.release(self.held)
