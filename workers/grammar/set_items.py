"""The values of a set's items, and whether the start of an item can still become a new one.

A value's *key* is its one plain spelling, with an end mark. The *stem* of an unfinished item is what the keys
of all its completions start with. So an item whose stem starts no used key is new however it ends, and only
the few others need a search.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from seriatim.workers.grammar.matcher import GrammarFailure
from seriatim.workers.protocol.grammar import SetRule

END = b"\xff"  # No text holds it, and it sorts last.
EXACT_LENGTH = 15  # Numbers that are no longer than this are the same double only if they are equal.
_LONGEST_NUMBER = 400  # Every double can be written in less. The search gives up there.
_MOST_CACHED = 4096
_NUMBER_STARTS = frozenset(b"-0123456789")
_ESCAPE = re.compile(rb'\\(?:u([0-9a-fA-F]{4})|(["\\/bfnrt])|.*)', re.DOTALL)
_UNESCAPED = dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True))


def is_number(text: bytes) -> bool:
    return bool(text) and text[0] in _NUMBER_STARTS


def unescape(text: bytes) -> tuple[bytes, bytes]:
    """What the start of a string says, and the escape that it stops in the middle of."""
    unfinished = b""

    def character(escape: re.Match[bytes]) -> bytes:
        nonlocal unfinished
        if escape[1]:  # llguidance writes only control characters so.
            return chr(int(escape[1], 16)).encode(errors="surrogatepass")
        if escape[2]:
            return bytes([_UNESCAPED[escape[2][0]]])
        unfinished = escape[0]
        return b""

    return (_ESCAPE.sub(character, text) if b"\\" in text else text), unfinished


def _number_stem(text: bytes) -> bytes:
    stem = text.rstrip(b"0").rstrip(b".") if b"." in text else text
    return b"" if stem in (b"-", b"-0") else stem


class Used(NamedTuple):
    """The values that a set has so far."""

    has_doubles: bool  # Then numbers are compared as doubles, since that is what most parsers make of them.
    keys: tuple[bytes, ...] = ()  # Sorted.

    def key_of(self, item: bytes) -> bytes:
        if not is_number(item):
            return unescape(item[:-1] if item[:1] == b'"' else item)[0] + END
        if self.is_vague(item):
            item = format(Decimal(repr(float(item))), "f").encode()
        return (_number_stem(item) or b"0") + END

    def is_vague(self, text: bytes) -> bool:
        """A number that an exponent or rounding can take to other digits than its own."""
        return self.has_doubles and is_number(text) and (len(text) > EXACT_LENGTH or b"e" in text.lower())

    def stem_of(self, text: bytes) -> bytes:
        if not is_number(text):
            return unescape(text)[0]
        if not self.is_vague(text):
            return _number_stem(text)
        head = text[:EXACT_LENGTH]
        rest = text[EXACT_LENGTH:]
        # Rounding reaches the digits of the head only by a carry through a 9.
        is_firm = b"." in head and b"e" not in text.lower() and not rest.startswith(b"9")
        return _number_stem(head) if is_firm else b""

    def has(self, start: bytes) -> bool:
        """Whether a key starts so. Only a key itself starts with a whole key."""
        index = bisect_left(self.keys, start)
        return index < len(self.keys) and self.keys[index].startswith(start)

    def may_repeat(self, text: bytes) -> bool:
        return self.has(self.stem_of(text))

    def bytes_after(self, stem: bytes) -> set[int]:
        """Those that follow it in a key."""
        keys = self.keys[bisect_left(self.keys, stem) : bisect_left(self.keys, stem + END)]
        return {key[len(stem)] for key in keys}

    def plus(self, key: bytes) -> "Used":
        index = bisect_left(self.keys, key)
        return Used(self.has_doubles, (*self.keys[:index], key, *self.keys[index:]))


class Outlook(NamedTuple):
    """What the start of an item can still become."""

    is_whole: bool
    next_bytes: bytes


class ItemGrammar:
    """The texts that one set takes as an item, by an llguidance matcher whose tokens are single bytes."""

    def __init__(self, rule: SetRule, matcher: Any) -> None:
        self.rule = rule
        self._matcher = matcher
        self._taken = b""
        self._outlooks: dict[bytes, Outlook | None] = {}

    def outlook(self, text: bytes) -> Outlook | None:
        """None if no item starts so."""
        if text not in self._outlooks:
            if len(self._outlooks) >= _MOST_CACHED:
                self._outlooks.clear()
            self._outlooks[text] = self._look(text)
        return self._outlooks[text]

    def _look(self, text: bytes) -> Outlook | None:
        matcher = self._matcher
        shared = _shared_length(self._taken, text)
        found = None
        matcher.rollback(len(self._taken) - shared)
        self._taken = text[: shared + matcher.try_consume_tokens(list(text[shared:]))]
        if self._taken == text:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8, 32), bitorder="little")
            found = Outlook(matcher.is_accepting(), bytes(np.flatnonzero(bits).tolist()))
        if matcher.is_error():
            raise GrammarFailure(matcher.get_error())
        return found

    def is_item(self, text: bytes) -> bool:
        return (outlook := self.outlook(text)) is not None and outlook.is_whole

    def new_starts(self, text: bytes, used: Used) -> Iterator[bytes]:
        """Texts that go on from this one, and are sure to lead to a value that is not used."""
        pending = [text]
        seen = set()
        while pending:
            text = pending.pop()
            if (outlook := self.outlook(text)) is None:
                continue
            if used.is_vague(text) and _is_settled(text):
                if not used.has(used.key_of(text + b"0")):
                    yield text
                continue
            if outlook.is_whole and not used.has(used.key_of(text)):
                yield text
            if is_number(text) and len(text) >= _LONGEST_NUMBER:
                continue
            for longer in (text + bytes([byte]) for byte in outlook.next_bytes):
                if (meaning := _meaning(longer)) in seen:
                    continue
                seen.add(meaning)
                if used.may_repeat(longer) or _is_closed(longer):
                    pending.append(longer)
                else:
                    yield longer

    def has_values(self, count: int) -> bool:
        """Whether there are that many different ones. Stems of which none starts another have one each."""
        used = Used(self.rule.has_doubles)
        level = [b""]
        stems = set[bytes]()
        while level:
            longer: dict[tuple[bytes, bytes], bytes] = {}
            for text in level:
                if (outlook := self.outlook(text)) is None:
                    continue
                if outlook.is_whole:
                    stems.add(used.key_of(text))
                starts = (text + bytes([byte]) for byte in outlook.next_bytes)
                longer |= {_meaning(each): each for each in starts}
            level = [text for text in longer.values() if not used.is_vague(text)]
            stems.update(used.key_of(text) if _is_closed(text) else used.stem_of(text) for text in level)
            stems -= {stem for stem, following in pairwise(sorted(stems)) if following.startswith(stem)}
            if len(stems) >= count:
                return True
        return False


def _is_closed(text: bytes) -> bool:
    """Whether it is a string with its last quote."""
    return len(text) > 1 and text.endswith(b'"') and not unescape(text[:-1])[1]


def _meaning(text: bytes) -> tuple[bytes, bytes]:
    """The same for two spellings of one start of a string."""
    return (unescape(text[:-1])[0], b'"') if _is_closed(text) else unescape(text)


def _is_settled(number: bytes) -> bool:
    """Whether more digits leave it the same double."""
    least = number if number[-1:].isdigit() else number + b"0"
    return float(least) == float(number + b"9" * 20)


def _shared_length(first: bytes, second: bytes) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
