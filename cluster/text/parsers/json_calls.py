"""Calls whose arguments are JSON, which is passed on as the model writes it."""

import json

from seriatim.cluster.text.parsers.parser import FINISH, Reading
from seriatim.cluster.text.parsers.tagged import TaggedParser

_IDLE_KEYS = ("type", "id")
CALL_KEYS = ("name", "arguments", "parameters", *_IDLE_KEYS)


class _Brackets:
    """Finds where a JSON object or string ends, and no more: what lies between is the model's own affair."""

    def __init__(self) -> None:
        self._depth = 0
        self._quoted = False
        self._escaped = False

    def admits(self, symbol: str) -> bool:
        return symbol != FINISH and (self._quoted or symbol[0] != "<")

    def is_closed_by(self, symbol: str) -> bool:
        if self._escaped:
            self._escaped = False
        elif self._quoted:
            self._escaped = symbol == "\\"
            self._quoted = symbol != '"'
        else:
            self._quoted = symbol == '"'
            self._depth += (symbol in ("{", "[")) - (symbol in ("}", "]"))
        return not self._quoted and self._depth == 0


class JsonCallParser(TaggedParser):
    """The parser of formats that have no notation of their own."""

    def _value(self, start: int) -> Reading[tuple[str, int] | None]:
        """The text of the string or object at `start`, and where it ends."""
        brackets = _Brackets()
        end = start
        if (yield from self._peek(start)) not in ('"', "{"):
            return None
        while brackets.admits(symbol := (yield from self._peek(end))):
            end += 1
            if brackets.is_closed_by(symbol):
                symbols = (self._symbols[index] for index in range(start, end))
                return "".join(each for each in symbols if each not in self._unprinted), end
        return None

    def _call(self, start: int) -> Reading[bool]:
        if (call := self._syntax.parsers.calls.call) is None:
            return (yield from self._object(start))
        header = yield from self._header(call, start)
        if not header or (yield from self._peek(header[1])) != "{":
            return False
        self._take(header[1])
        yield from self._stream_arguments(header[0])
        if not self.is_done:
            yield from self._skip(call.tail)
        return True

    def _object(self, start: int) -> Reading[bool]:
        """A call that holds its own name."""
        if (yield from self._peek(start)) != "{":
            return False
        members: dict[str, str] = {}
        at = yield from self._spaces(start + 1)
        while (yield from self._peek(at)) != "}":
            found = yield from self._value(at)
            if not found or (key := found[0][1:-1]) not in CALL_KEYS:
                return False
            key = key.replace("parameters", "arguments")
            at = yield from self._past(":", found[1])
            if key in members:
                return False
            if key == "arguments" and "name" in members and (yield from self._peek(at)) == "{":
                self._take(at)
                if (yield from self._stream_arguments(members["name"])):
                    yield from self._skip_idle_members()
                    yield from self._skip("}")
                return True
            if not (found := (yield from self._value(at))):
                return False
            members[key] = _unquoted(found[0]) if key == "arguments" else found[0][1:-1]
            at = yield from self._past(",", found[1])
            if key == "name" and members[key] not in self._syntax.tool_names:
                return False
        if "name" not in members:
            return False
        self._take(at + 1)
        self._open_call(members["name"])
        self._emit("call", members.get("arguments") or "{}")
        self._close_call()
        return True

    def _stream_arguments(self, name: str) -> Reading[bool]:
        """Whether they came to their end."""
        self._open_call(name)
        brackets = _Brackets()
        closer = self._syntax.parsers.calls.closer
        while brackets.admits(symbol := (yield from self._peek())):
            if symbol == "\n" and closer and (yield from self._length_of(closer, 1)):
                break  # No JSON string holds a newline, so a stray quote cannot swallow the next call.
            self._emit("call", self._take())
            if brackets.is_closed_by(symbol):
                self._close_call()
                return True
        return False

    def _skip_idle_members(self) -> Reading[None]:
        while (yield from self._peek(at := (yield from self._spaces()))) == ",":
            key = yield from self._value((yield from self._spaces(at + 1)))
            if not key or key[0][1:-1] not in _IDLE_KEYS:
                return
            if not (value := (yield from self._value((yield from self._past(":", key[1]))))):
                return
            self._take(value[1])


def _unquoted(text: str) -> str:
    """What a JSON string says. Anything else stays as it is."""
    try:
        said = json.loads(text) if text[0] == '"' else text
        said.encode()  # JSON can spell half a surrogate pair.
    except ValueError:
        return text
    return str(said)
