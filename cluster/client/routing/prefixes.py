"""Estimating how much of a prompt an engine has cached, from the prompts that it was sent."""

import hashlib
from array import array
from collections import OrderedDict
from itertools import accumulate, pairwise, repeat

from seriatim.cluster.protocol.outcome import PrefixHashes
from seriatim.cluster.protocol.request import EngineRequest

# A prompt has a hash for each of these lengths that it reaches.
# Each is at least 16 tokens and about a sixteenth past the last, so 128k tokens make some 120 hashes.
_ENDS = tuple(accumulate(repeat(0, 256), lambda end, _: end + max(16, end // 16), initial=0))
_MAX_HASHES = 1 << 16


def prefix_hashes_of(request: EngineRequest) -> PrefixHashes:
    """Of its first prompt. Like block keys, they cover the tenant, salt, adapter, tokens and images."""
    choice = request.choices[0]
    prefix_hashes = []
    digest = hashlib.blake2b(
        ascii((request.tenant, request.cache_salt, request.adapter_key)).encode(), digest_size=8
    )
    for start, stop in pairwise(_ENDS):
        if stop > len(choice.prompt):
            break
        digest.update(array("i", choice.prompt[start:stop]))
        digest.update("".join(span.key for span in choice.images if start <= span.start < stop).encode())
        prefix_hashes.append(int.from_bytes(digest.digest()))
    return tuple(prefix_hashes)


def tokens_in(prefix_hashes: PrefixHashes) -> int:
    return _ENDS[len(prefix_hashes)]


class PrefixIndex:
    """The prefix hashes of the prompts that one engine has had.

    It forgets as the block pool does: the least recently used first, and a tail before its prefix.
    """

    def __init__(self) -> None:
        self.max_tokens = 0
        self._tokens_by_hash: OrderedDict[int, int] = OrderedDict()
        self._num_tokens = 0

    def add(self, prefix_hashes: PrefixHashes) -> None:
        held = self._tokens_by_hash
        for index in reversed(range(len(prefix_hashes))):
            size = _ENDS[index + 1] - _ENDS[index]
            self._num_tokens += size - held.pop(prefix_hashes[index], 0)
            held[prefix_hashes[index]] = size
        while self._num_tokens > self.max_tokens or len(held) > _MAX_HASHES:
            self._num_tokens -= held.popitem(last=False)[1]

    def match(self, prefix_hashes: PrefixHashes) -> int:
        """In tokens."""
        return _ENDS[
            next(
                (i for i, mark in enumerate(prefix_hashes) if mark not in self._tokens_by_hash),
                len(prefix_hashes),
            )
        ]
