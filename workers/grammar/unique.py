"""`uniqueItems`, which no grammar can express, as a matcher that narrows the masks of llguidance's.

Only the grammar knows whether a `[` opens a set, so a copy of it is asked: the *probe*, which reads single
bytes, and in which each set also takes an item that names it. From there to its `]`, a set is followed here.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from seriatim.workers.grammar.masks import Mask, clear_bits
from seriatim.workers.grammar.matcher import GrammarFailure, Matcher
from seriatim.workers.grammar.set_items import END, EXACT_LENGTH, ItemGrammar, Used, is_number, unescape
from seriatim.workers.protocol.grammar import SET_NAME, SetRule

_QUOTE, _BACKSLASH, _COMMA, _OPEN = b'"\\,['
_SPACES = frozenset(b" \n\t")
_ITEM_STARTS = frozenset(b'"-0123456789tfn')
_DELIMITERS = _SPACES | {*b",]"}
_NUMERIC = frozenset(b"+-.0123456789Ee")
_ESCAPED = frozenset(b'"\\/bfnrtu0123456789ABCDEFacde')
_NAME_START = [*b'{"', *SET_NAME.encode()]


class Pieces:
    """An alphabet's tokens by their bytes, and the few that can go from a new value on to a repeated one."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.by_id = pieces
        self._ids = np.array(sorted(range(len(pieces)), key=pieces.__getitem__))
        self._sorted = sorted(pieces)
        self.bytes_after = lru_cache(maxsize=1 << 14)(self._bytes_after)
        self.most_digits = max(map(len, re.findall(rb"[0-9]*\.?[0-9]+\.?", END.join(pieces))), default=1)
        self.towards_a_quote: dict[bytes, set[int]] = {}  # As `bytes_after`, among tokens that have one.
        for piece in (piece for piece in pieces if _QUOTE in piece):
            for length, byte in enumerate(piece):
                self.towards_a_quote.setdefault(piece[:length], set()).add(byte)
        few = [(token, piece) for token, piece in enumerate(pieces) if re.search(rb",|[0-9][eE]", piece)]

        def matching(*patterns: bytes) -> Any:
            pattern = re.compile(b"|".join(patterns), re.DOTALL)
            return np.array([token for token, piece in few if pattern.search(piece)], np.int64)

        opening = rb'\[\s*[-0-9"tfn].*,'
        self.opening_a_set = matching(opening)
        self.leaving_a_string = matching(rb'".*,')
        self.entering_the_next = matching(rb'".*,\s*(?:".|[^\s"])', rb'".*' + opening)
        self.leaving_any_item = matching(b"")

    def starting_with(self, start: bytes) -> list[int]:
        found: list[int] = self._ids[self._index(start) : self._index(start + END)].tolist()
        return found

    def _index(self, start: bytes) -> int:
        return bisect_left(self._sorted, start)

    def _bytes_after(self, start: bytes) -> frozenset[int]:
        found = []
        index = self._index(start + b"\0")
        end = self._index(start + END)
        while index < end:
            found.append(self._sorted[index][len(start)])
            index = self._index(start + bytes([found[-1]]) + END)
        return frozenset(found)


@dataclass(slots=True)
class _Set:
    """An open array between two items. Under `anyOf` it may be one of several sets, or no set after all."""

    grammars: tuple[ItemGrammar, ...]  # Of the sets that take all its items so far.
    used: Used
    verdicts: dict[bytes, bool] = field(default_factory=dict)

    def can_finish(self, text: bytes) -> bool:
        """An item that none of the sets takes is for some other branch of the grammar to judge."""
        if not self.used.may_repeat(text):
            return True
        if text not in self.verdicts:
            takers = [grammar for grammar in self.grammars if grammar.outlook(text)]
            self.verdicts[text] = not takers or any(any(each.new_starts(text, self.used)) for each in takers)
        return self.verdicts[text]

    def has_strings_to_spare(self) -> bool:
        """Whether another string can start, whichever one is added first."""
        if len(self.grammars) > 1:
            return False
        starts = islice(self.grammars[0].new_starts(b'"', self.used), 2)
        return len({self.used.stem_of(start) for start in starts if b"\\" not in start}) == 2


class _Place(NamedTuple):
    set: _Set | None = None  # None outside one.
    item: bytes | None = b""  # As far as it is written. None from its end to the next comma.


_OUTSIDE = _Place()


class UniqueMatcher(Matcher):
    """A matcher that forbids repeated items.

    Its state follows from the tokens alone. `probe` and `items` are fresh llguidance matchers of bytes.
    """

    def __init__(
        self,
        inner: Matcher,
        pieces: Pieces,
        slots: dict[int, int],
        probe: Any,
        items: Sequence[tuple[SetRule, Any]],
    ) -> None:
        self._inner = inner
        self._pieces = pieces
        self._slots = slots
        self._items = items
        self.control_ids = inner.control_ids
        self._probe = probe.deep_copy()
        self._grammars: dict[int, ItemGrammar] = {}
        self._place = self._place_before = _OUTSIDE
        self._last: Sequence[int] = ()  # The probe is a token behind, so that it never has to retreat.

    def advance(self, token: int) -> None:
        self._inner.advance(token)
        if not self._probe.consume_tokens(list(self._last)):
            raise GrammarFailure(self._probe.get_error())
        self._last = ()
        place = self._place if token in self._slots else self._after(self._pieces.by_id[token])
        if place is None:
            raise GrammarFailure(f"the token {token} repeats an item")
        self._last = [self._slots[token]] if token in self._slots else self._pieces.by_id[token]
        self._place_before = self._place
        self._place = place

    def retreat(self) -> None:
        self._inner.retreat()
        self._place = self._place_before
        self._last = ()

    def is_complete(self) -> bool:
        return self._inner.is_complete()

    def narrow(self, mask: Mask) -> None:
        self._inner.narrow(mask)
        clear_bits(mask, self._repeating())
        tokens = self._far_reaching()
        allowed = tokens[mask[tokens >> 5] >> (tokens & 31) & 1 == 1].tolist()
        by_id = self._pieces.by_id
        slots = self._slots
        clear_bits(mask, [t for t in allowed if t not in slots and self._after(by_id[t]) is None])

    def _repeating(self) -> list[int]:
        """The tokens that come to a dead end without ever leaving the used values."""
        found: list[int] = []
        pending = [(b"", self._place)]
        while pending:
            start, place = pending.pop()
            for byte in self._pieces.bytes_after(start) & self._risky_bytes(place, start):
                longer = start + bytes([byte])
                if (following := self._step(place, longer)) is None:
                    found += self._pieces.starting_with(longer)
                elif self._pieces.bytes_after(longer):
                    pending.append((longer, following))
        return found

    def _risky_bytes(self, place: _Place, start: bytes) -> frozenset[int]:
        if place.set is None or not place.set.used.keys:
            return frozenset()
        used = place.set.used
        item = place.item or b""
        if not used.may_repeat(item):
            if not (used.has_doubles and is_number(item)):
                return frozenset()
            can_round = len(item) <= EXACT_LENGTH < len(item) + self._pieces.most_digits
            return _NUMERIC if can_round else frozenset(b"eE")
        if not item:
            return _DELIMITERS | _ITEM_STARTS
        if item[0] != _QUOTE:
            return _DELIMITERS | (_NUMERIC if is_number(item) else used.bytes_after(item))
        if all(each.rule.has_free_strings for each in place.set.grammars):
            return frozenset(self._pieces.towards_a_quote.get(start, ()))
        stem, escape = unescape(item)
        return _ESCAPED if escape else frozenset({_QUOTE, _BACKSLASH, *used.bytes_after(stem)})

    def _far_reaching(self) -> Any:
        """The tokens that could leave the used values, and then still come to a dead end."""
        within, item = self._place
        if within is None:
            return self._pieces.opening_a_set
        if not item or item[0] != _QUOTE:
            return self._pieces.leaving_any_item
        spare = within.has_strings_to_spare()
        return self._pieces.entering_the_next if spare else self._pieces.leaving_a_string

    def _after(self, piece: bytes) -> _Place | None:
        place: _Place | None = self._place
        for length in range(1, len(piece) + 1):
            place = place and self._step(place, piece[:length])
        return place

    def _step(self, place: _Place, start: bytes) -> _Place | None:
        """The place after the last byte of a token's `start`, or None if that is a dead end."""
        within, item = place
        byte = start[-1]
        if within and item:
            if item[0] == _QUOTE and byte == _QUOTE and not unescape(item)[1]:
                return _finish(within, item + b'"')
            if item[0] == _QUOTE or byte not in _DELIMITERS:
                return _extend(within, item + start[-1:])
            finished = _finish(within, item)
            return finished and self._step(finished, start)
        if byte == _OPEN:
            return self._open(start)
        if within is None or byte in _SPACES:
            return place
        if item is None and byte == _COMMA:
            count = len(within.used.keys)
            roomy = tuple(each for each in within.grammars if count < each.rule.max_items)
            return _extend(within if roomy == within.grammars else _Set(roomy, within.used), b"")
        return _extend(within, start[-1:]) if item is not None and byte in _ITEM_STARTS else _OUTSIDE

    def _open(self, start: bytes) -> _Place:
        def takes(more: Sequence[int]) -> bool:
            tokens = [*self._last, *start, *more]
            return bool(self._probe.validate_tokens(tokens) == len(tokens))

        if not takes(_NAME_START) or takes(SET_NAME.encode()):  # Free text takes anything.
            return _OUTSIDE
        numbers = [number for number in range(len(self._items)) if takes([*_NAME_START, *b'%d"' % number])]
        for number in set(numbers) - self._grammars.keys():
            rule, fresh = self._items[number]
            self._grammars[number] = ItemGrammar(rule, fresh.deep_copy())
        grammars = tuple(self._grammars[number] for number in numbers)
        return _extend(_Set(grammars, Used(any(each.rule.has_doubles for each in grammars))), b"") or _OUTSIDE


def _extend(within: _Set, item: bytes) -> _Place | None:
    if not within.grammars:
        return _OUTSIDE
    return _Place(within, item) if within.can_finish(item) else None


def _finish(within: _Set, item: bytes) -> _Place | None:
    if not (grammars := tuple(each for each in within.grammars if each.is_item(item))):
        return _OUTSIDE
    key = within.used.key_of(item)
    return None if within.used.has(key) else _Place(_Set(grammars, within.used.plus(key)), None)
