"""Estimating how much of a prompt an engine has cached, from the prompts that it was sent."""

import hashlib
from array import array
from collections import OrderedDict
from itertools import accumulate, pairwise, repeat

from seriatim.cluster.protocol.request import EngineRequest

# Hashes of a prompt's beginnings, one for each of _ENDS that it reaches.
Marks = tuple[int, ...]
# Each is at least 16 tokens and about a sixteenth past the last, so 128k tokens make some 120 marks.
_ENDS = tuple(accumulate(repeat(0, 256), lambda end, _: end + max(16, end // 16), initial=0))
_MAX_MARKS = 1 << 16


def marks_of(request: EngineRequest) -> Marks:
    """Of its first prompt. Like block keys, they cover the tenant, salt, tokens and images."""
    choice, marks = request.choices[0], []
    digest = hashlib.blake2b(ascii((request.tenant, request.cache_salt)).encode(), digest_size=8)
    for start, stop in pairwise(_ENDS):
        if stop > len(choice.prompt):
            break
        digest.update(array("i", choice.prompt[start:stop]))
        digest.update("".join(span.key for span in choice.images if start <= span.start < stop).encode())
        marks.append(int.from_bytes(digest.digest()))
    return tuple(marks)


def tokens_in(marks: Marks) -> int:
    return _ENDS[len(marks)]


class PrefixIndex:
    """It forgets as the block pool does: the least recently used first, and a tail before its prefix."""

    def __init__(self) -> None:
        self.max_tokens = 0
        self._tokens_by_mark: OrderedDict[int, int] = OrderedDict()
        self._num_tokens = 0

    def add(self, marks: Marks) -> None:
        held = self._tokens_by_mark
        for index in reversed(range(len(marks))):
            size = _ENDS[index + 1] - _ENDS[index]
            self._num_tokens += size - held.pop(marks[index], 0)
            held[marks[index]] = size
        while self._num_tokens > self.max_tokens or len(held) > _MAX_MARKS:
            self._num_tokens -= held.popitem(last=False)[1]

    def match(self, marks: Marks) -> int:
        """In tokens."""
        return _ENDS[
            next((i for i, mark in enumerate(marks) if mark not in self._tokens_by_mark), len(marks))
        ]
