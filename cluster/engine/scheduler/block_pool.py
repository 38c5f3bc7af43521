"""KV blocks: who holds each, and which can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from seriatim.workers.protocol.images import ImageSpan
from seriatim.workers.protocol.scheduler_output import NULL_BLOCK


def root_key(fingerprint: str, tenant: str, cache_salt: str | None, adapter: str | None) -> bytes:
    return hashlib.sha256(ascii((fingerprint, tenant, cache_salt, adapter)).encode()).digest()


def block_key(parent: bytes, tokens: Sequence[int], images: Sequence[ImageSpan] = ()) -> bytes:
    """A key stands for the block's tokens, the images that begin in it, and everything before them."""
    key = hashlib.sha256(parent + array("i", tokens).tobytes()).digest()
    return hashlib.sha256(ascii((key, images)).encode()).digest() if images else key


class BlockPool:
    """Allocates KV blocks, counts their holders, and is the prefix cache."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A stack, so that memory already touched is used again before new memory is.
        self._blank = list(range(NULL_BLOCK + num_blocks, NULL_BLOCK, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Cached and unheld, oldest first.
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def count_unheld(self, blocks: Iterable[int]) -> int:
        """How many free blocks `hold` would use up."""
        return sum(block not in self._holders for block in blocks)

    def count_holders(self, block: int) -> int:
        return self._holders[block]

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        if count > self.num_free:
            raise RuntimeError(f"{count} blocks were asked for, and {self.num_free} are free")
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full, computed block for reuse. It takes the place of a twin that nobody holds."""
        if (twin := self._by_key.get(key)) is not None:
            if twin in self._holders:
                return
            del self._evictable[twin], self._key_of[twin]
            self._blank.append(twin)
        self._by_key[key] = block
        self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that a sequence's tail is evicted before the prefix that others may share.
        for block in reversed(blocks):
            if holders := self._holders.pop(block) - 1:
                self._holders[block] = holders
            elif block in self._key_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_key[self._key_of.pop(block)]
        return block
