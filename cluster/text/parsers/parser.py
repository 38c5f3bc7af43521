"""The base class of the streaming parsers, and the parts that they emit.

A parser is a generator that reads one symbol at a time: a character, a marker's token, or the end. It cannot
tell how they were grouped, it only moves forward, and whatever it cannot read becomes text.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable
from typing import Literal, NamedTuple, TypeVar

from seriatim.cluster.text.parsers.config import Syntax

_T = TypeVar("_T")
Reading = Generator[None, None, _T]  # It yields when it needs more symbols.
Section = Literal["reasoning", "content", "call", "framing"]
FINISH = ""  # The symbol after the last.
_SPACES = frozenset(" \t\n\r")


class Part(NamedTuple):
    """A step forward in the reasoning, the content or a call's arguments. A call's first has its name."""

    kind: Section
    text: str
    call: int = 0
    name: str | None = None


def merged(parts: Iterable[Part]) -> tuple[Part, ...]:
    """With each run of one kind, or of one call, as a single part."""
    runs: list[tuple[Part, list[str]]] = []
    for part in parts:
        if not runs or (part.kind, part.call) != (runs[-1][0].kind, runs[-1][0].call):
            runs.append((part, []))
        runs[-1][1].append(part.text)
    return tuple(first._replace(text="".join(texts)) for first, texts in runs)


class Parser(ABC):
    """Splits a choice's text into reasoning, content and calls as it arrives.

    `unprinted` has the markers that leave no text where they mark nothing.
    """

    def __init__(self, syntax: Syntax, unprinted: frozenset[str]) -> None:
        self._syntax = syntax
        self._unprinted = unprinted
        self._symbols: deque[str] = deque()
        self._parts: list[Part] = []
        self._spellings: dict[str, list[str]] = {}
        self.section: Section = "framing"
        self.num_calls = self.num_whole_calls = 0
        self.is_cut_short = False  # Set it before the FINISH of a reply that the model did not end itself.
        self._reading = self._read()
        next(self._reading)

    @property
    def is_done(self) -> bool:
        return self._syntax.one_call and self.num_whole_calls > 0

    @property
    def is_holding(self) -> bool:
        return bool(self._symbols)

    def feed(self, symbols: Iterable[str]) -> list[Part]:
        self._symbols.extend(symbols)
        next(self._reading, None)
        parts = self._parts
        self._parts = []
        return parts

    @abstractmethod
    def _read(self) -> Reading[None]:
        """The whole reply."""

    def _peek(self, ahead: int = 0) -> Reading[str]:
        """Never look past a FINISH."""
        while len(self._symbols) <= ahead:
            yield
        return self._symbols[ahead]

    def _take(self, count: int = 1) -> str:
        """Symbols that have been peeked at, as they print."""
        symbols = (self._symbols.popleft() for _ in range(count))
        return "".join(symbol for symbol in symbols if symbol not in self._unprinted)

    def _spaces(self, start: int = 0) -> Reading[int]:
        """Where the whitespace from `start` ends."""
        while (yield from self._peek(start)) in _SPACES:
            start += 1
        return start

    def _symbols_of(self, framing: str) -> list[str]:
        if framing not in self._spellings:
            parsers = self._syntax.parsers
            pieces = ([piece] if piece in parsers.markers else piece for piece in parsers.split(framing))
            self._spellings[framing] = [symbol for piece in pieces for symbol in piece]
        return self._spellings[framing]

    def _length_of(self, framing: str, start: int = 0) -> Reading[int]:
        """How many symbols from `start` are exactly the framing, or 0 if they are not."""
        symbols = self._symbols_of(framing)
        for index, symbol in enumerate(symbols, start):
            if (yield from self._peek(index)) != symbol:
                return 0
        return len(symbols)

    def _follow(self, framing: str, start: int = 0) -> Reading[tuple[int, bool]]:
        """How far the symbols from `start` agree with the framing, and whether that is all of it.

        Any whitespace may stand before it, beside its markers, and where it has some. None is taken after it.
        """
        may_have_spaces = True
        for symbol in self._symbols_of(framing.strip()):
            if may_have_spaces or symbol in _SPACES or len(symbol) > 1:
                start = yield from self._spaces(start)
            if symbol not in _SPACES:
                if (yield from self._peek(start)) != symbol:
                    return start, False
                start += 1
            may_have_spaces = len(symbol) > 1
        return start, True

    def _skip(self, framing: str) -> Reading[bool]:
        """Take the framing if it comes next, or as much of it as there is before the reply ends."""
        end, is_whole = yield from self._follow(framing)
        if is_whole or (yield from self._peek(end)) == FINISH:
            self._take(end)
        return is_whole

    def _take_to_finish(self, framing: str) -> Reading[bool]:
        """Take the beginning of the framing, if the reply was cut short there."""
        for index, symbol in enumerate(self._symbols_of(framing)):
            if (found := (yield from self._peek(index))) != symbol:
                if is_cut := found == FINISH and self.is_cut_short:
                    self._take(index)
                return is_cut
        return False

    def _emit(self, kind: Section, text: str) -> None:
        self.section = kind
        if text:
            self._parts.append(Part(kind, text, self.num_calls - 1 if kind == "call" else 0))

    def _open_call(self, name: str) -> None:
        self._parts.append(Part("call", "", self.num_calls, name))
        self.section = "call"
        self.num_calls = self.num_calls + 1

    def _close_call(self) -> None:
        self.section = "framing"
        self.num_whole_calls = self.num_whole_calls + 1
