"""Builds a grammar in llguidance's Lark, one definition at a time."""

from collections.abc import Iterable

from seriatim.cluster.grammar.notation import literal, regex_of
from seriatim.cluster.text.parsers.config import ParserConfig

ANY_TEXT = "/(?s:.*)/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class LarkWriter:
    """The definitions of one grammar.

    The parser config's i-th marker is written as the special token `first_slot` + i, which no text can match.
    """

    def __init__(self, parsers: ParserConfig, first_slot: int) -> None:
        self._parsers = parsers
        self.slots = {marker: f"<[{slot}]>" for slot, marker in enumerate(parsers.markers, first_slot)}
        self.lines = ["TEXT: /(?s:.+)/"]
        self._num_names = 0
        self._terminals: dict[str, str] = {}

    def new_name(self, prefix: str = "r") -> str:
        """For a definition that is added later. One in capitals is a terminal's."""
        self._num_names += 1
        return f"{prefix}{self._num_names}"

    def rule(self, body: str, options: str = "") -> str:
        name = self.new_name()
        self.lines.append(f"{name}{options}: {body}")
        return name

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = self.new_name("T")
            self.lines.append(f"{self._terminals[body]}: {body}")
        return self._terminals[body]

    def framing(self, text: str) -> str:
        return " ".join(self.slots.get(piece) or literal(piece) for piece in self._parsers.split(text))

    def until(self, framing: str, text: str = "TEXT") -> str:
        """Free text, and then the framing."""
        first = self._parsers.split(framing)[0]
        if first in self.slots:
            return f"{text}? {self.framing(framing)}"
        return f"{self.rule(f'{text}? {literal(first)}', '[lazy]')} {self.framing(framing[len(first) :])}"

    def closed_by(self, text: str, closer: str, ends: Iterable[str]) -> str:
        """A terminal's text that holds none of `ends`, and then the closer.

        The two are one terminal as far as they can be, since the lexer never gives back what it has read.
        """
        spelt = [end for end in ends if not self.slots.keys() & set(self._parsers.split(end))]
        inside = text + "".join(f" & ~/(?s:.*){regex_of(end)}(?s:.*)/" for end in spelt)
        first = self._parsers.split(closer)[0]
        if first in self.slots:
            return f"{self.terminal(inside)} {self.framing(closer)}"
        return f"{self.terminal(f'({inside}) {literal(first)}')} {self.framing(closer[len(first) :])}"
