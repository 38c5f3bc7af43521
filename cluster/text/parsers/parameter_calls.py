"""Calls whose arguments stand between tags, as Qwen3-Coder and GLM write them. They leave as JSON."""

from seriatim.cluster.text.parsers.argument_types import ArgumentTypes
from seriatim.cluster.text.parsers.config import Syntax
from seriatim.cluster.text.parsers.formats import NamedCall
from seriatim.cluster.text.parsers.notations import Parameters, as_json
from seriatim.cluster.text.parsers.parser import FINISH, Reading
from seriatim.cluster.text.parsers.tagged import TaggedParser

LONGEST_KEY = 256


class ParameterCallParser(TaggedParser):
    """The parser of `Parameters`. A string is streamed, and any other value is held until it is whole."""

    def __init__(self, syntax: Syntax, unprinted: frozenset[str], call: NamedCall, tags: Parameters) -> None:
        self._form = call
        self._tags = tags
        # Each as the model should write it, which may be with a newline that is not the value's.
        self._value_ends = (tags.after_value.rstrip(), *syntax.parsers.calls.value_ends)
        super().__init__(syntax, unprinted)

    def _call(self, start: int) -> Reading[bool]:
        if not (header := (yield from self._header(self._form, start))):
            return False
        name, start = header
        if not ((yield from self._key(start)) or (yield from self._is_end(start))):
            return False
        self._take(start)
        self._open_call(name)
        self._emit("call", "{")
        comma = ""
        while found := (yield from self._key(0)):
            self._take(found[1])
            self._emit("call", f"{comma}{as_json(found[0])}: ")
            if not (yield from self._value(ArgumentTypes(self._syntax.schemas.get(name), found[0]))):
                return True
            comma = ", "
        has_ended = (yield from self._peek((yield from self._spaces()))) == FINISH and not self.is_cut_short
        if has_ended or (yield from self._is_end(0)):
            self._emit("call", "}")
            self._close_call()
        yield from self._skip(self._form.tail)
        return True

    def _is_end(self, start: int) -> Reading[bool]:
        for ending in filter(None, (self._form.tail, self._syntax.parsers.calls.closer)):
            if (yield from self._follow(ending, start))[1]:
                return True
        return False

    def _key(self, start: int) -> Reading[tuple[str, int] | None]:
        """The key of the argument at `start`, and where its value begins."""
        start, is_whole = yield from self._follow(self._tags.before_key, start)
        key = ""
        while is_whole and len(key) <= LONGEST_KEY:
            end, is_over = yield from self._follow(self._tags.before_value, start + len(key))
            if is_over:
                is_padded = self._tags.before_value.endswith("\n") and (yield from self._peek(end)) == "\n"
                return key.strip(), end + is_padded
            if len(symbol := (yield from self._peek(start + len(key)))) != 1 or symbol == "\n":
                break
            key += symbol
        return None

    def _value(self, types: ArgumentTypes) -> Reading[bool]:
        """Whether it came to its end."""
        held: list[str] = []
        self._emit("call", '"' * types.is_text)
        while not (is_whole := (yield from self._ends_value())) and (yield from self._peek()) != FINISH:
            if types.is_text:
                self._emit("call", as_json(self._take())[1:-1])
                continue
            held.append(self._take())
            if held[-1] == '"' and types.expects_json(held[0]):
                held.append((yield from self._rest_of_string()))
        if is_whole:
            self._emit("call", '"' if types.is_text else types.as_json("".join(held)))
        elif not self.is_cut_short:
            self._emit("call", "".join(held))
        return is_whole

    def _rest_of_string(self) -> Reading[str]:
        """No JSON string holds a newline or a marker, so a stray quote cannot swallow what follows."""
        taken: list[str] = []
        is_escaped = False
        while len(symbol := (yield from self._peek())) == 1 and symbol != "\n":
            taken.append(self._take())
            if symbol == '"' and not is_escaped:
                break
            is_escaped = symbol == "\\" and not is_escaped
        return "".join(taken)

    def _ends_value(self) -> Reading[bool]:
        """The value's own closing tag is taken."""
        for ending in self._value_ends:
            if length := (yield from self._length_of(ending)):
                self._take(length if ending in self._value_ends[:2] else 0)
                return True
            if (yield from self._take_to_finish(ending)):
                break
        return False
