"""Calls whose arguments are literals, Python's or Gemma's. They are turned into JSON as they arrive."""

import json
import re
import string
from contextlib import suppress

from seriatim.cluster.text.parsers.config import Syntax
from seriatim.cluster.text.parsers.formats import NamedCall
from seriatim.cluster.text.parsers.notations import PYTHON_WORDS, Literals, as_json
from seriatim.cluster.text.parsers.parser import FINISH, Reading
from seriatim.cluster.text.parsers.tagged import TaggedParser

_MOST_DEPTH = 200
_LONGEST_KEY = 1024
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_NOT_IN_KEYS = frozenset(",:=()[]{}\"'<\n")
_AFTER_WORDS = frozenset(",)]}\n")
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPES = dict(zip("abfnrtv0\\/'\"", "\a\b\f\n\r\t\v\0\\/'\"", strict=True)) | {"\n": ""}
_HEX_DIGITS = frozenset(string.hexdigits)
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralCallParser(TaggedParser):
    """The parser of `Literals`. Its methods that read a value say whether it came to its end."""

    def __init__(self, syntax: Syntax, unprinted: frozenset[str], call: NamedCall, style: Literals) -> None:
        self._form = call
        self._style = style
        self._quotes = tuple(filter(None, (style.quote, '"""', "'''", '"', "'")))
        super().__init__(syntax, unprinted)

    def _call(self, start: int) -> Reading[bool]:
        if not (header := (yield from self._header(self._form, start))):
            return False
        name, start = header
        is_empty = (yield from self._peek(start)) == self._form.tail
        if not (is_empty or (yield from self._quote(start)) or (yield from self._bare_key(start, 0))):
            return False
        self._take(start)
        self._open_call(name)
        if (yield from self._items(self._form.tail, True, 0)):
            self._close_call()
        return True

    def _items(self, closer: str, has_keys: bool, depth: int) -> Reading[bool]:
        """What follows an opening bracket."""
        self._emit("call", "{" if has_keys else "[")
        comma = ""
        while True:
            self._take((yield from self._spaces()))
            if (symbol := (yield from self._peek())) == closer:
                self._take()
                self._emit("call", "}" if has_keys else "]")
                return True
            if symbol == FINISH:
                return False
            self._emit("call", comma)
            if (has_keys and not (yield from self._key(depth))) or not (yield from self._value(depth)):
                return False
            if not (yield from self._skip(",")) and not (yield from self._follow(closer))[1]:
                return False
            comma = ", "

    def _key(self, depth: int) -> Reading[bool]:
        if quote := (yield from self._quote(0)):
            if not ((yield from self._string(quote)) and (yield from self._skip(self._assign(depth)))):
                return False
        elif found := (yield from self._bare_key(0, depth)):
            self._take(found[1])
            self._emit("call", as_json(found[0]))
        else:
            return False
        self._emit("call", ": ")
        return True

    def _assign(self, depth: int) -> str:
        return ":" if depth else self._style.assign

    def _bare_key(self, start: int, depth: int) -> Reading[tuple[str, int] | None]:
        """The key at `start`, and where its value begins."""
        key = ""
        while len(symbol := (yield from self._peek(start + len(key)))) == 1 and len(key) < _LONGEST_KEY:
            if symbol in _NOT_IN_KEYS:
                break
            key += symbol
        return (key.strip(), start + len(key) + 1) if key and symbol == self._assign(depth) else None

    def _value(self, depth: int) -> Reading[bool]:
        self._take((yield from self._spaces()))
        for quote in self._quotes:
            if (yield from self._take_to_finish(quote)):
                return False
        if quote := (yield from self._quote(0)):
            return (yield from self._string(quote))
        if (symbol := (yield from self._peek())) in _CLOSERS:
            if depth >= _MOST_DEPTH:
                return False
            self._take()
            return (yield from self._items(_CLOSERS[symbol], symbol == "{", depth + 1))
        length = 0
        while len(symbol := (yield from self._peek(length))) == 1 and symbol not in _AFTER_WORDS:
            length += 1
        word = self._take(length).strip()
        if not word or (symbol == FINISH and self.is_cut_short):
            return False
        self._emit("call", _word_as_json(word))
        return True

    def _quote(self, start: int) -> Reading[str]:
        """The one that opens a string at `start`, if any does."""
        for quote in self._quotes:
            if (yield from self._length_of(quote, start)):
                return quote
        return ""

    def _string(self, quote: str) -> Reading[bool]:
        self._take(len(self._symbols_of(quote)))
        self._emit("call", '"')
        while not (length := (yield from self._length_of(quote))):
            if (yield from self._take_to_finish(quote)) or (symbol := (yield from self._peek())) == FINISH:
                return False
            if symbol == "\\" and quote != self._style.quote:
                self._emit("call", (yield from self._escape()))
            else:
                self._emit("call", as_json(self._take())[1:-1])
        self._take(length)
        self._emit("call", '"')
        return True

    def _escape(self) -> Reading[str]:
        """Take one, and spell it for JSON. As in Python, a backslash that begins none stands for itself."""
        if (letter := (yield from self._peek(1))) in _ESCAPES:
            self._take(2)
            return as_json(_ESCAPES[letter])[1:-1]
        count = _NUM_HEX_DIGITS.get(letter, 0)
        digits = ""
        symbol = letter
        while len(digits) < count and (symbol := (yield from self._peek(2 + len(digits)))) in _HEX_DIGITS:
            digits += symbol
        if symbol == FINISH:
            self._take(1 + len(letter) + len(digits))
            return ""
        if not count or len(digits) < count or int(digits, 16) > 0x10FFFF:
            self._take()
            return "\\\\"
        self._take(2 + count)
        return json.dumps(chr(int(digits, 16)))[1:-1]  # In ASCII, since it may be half of a surrogate pair.


def _word_as_json(word: str) -> str:
    """A word that is no constant and no number is a string that lacks its quotes."""
    word = PYTHON_WORDS.get(word, word)
    if _JSON_WORD.fullmatch(word):
        return word
    with suppress(ValueError):
        return json.dumps(float(word) if "." in word else int(word, 0), allow_nan=False)
    return as_json(word)
