"""Reasoning in <think> tags, and calls as JSON objects in any of the `CALL_FORMATS`.

The parser looks ahead without taking anything until it knows a call's name and has come to its arguments.
So a block that goes wrong before then is still all there, and is read again as text.
"""

import json

from seriatim.cluster.text.parsers.config import END_THINK, THINK
from seriatim.cluster.text.parsers.parser import FINISH, Parser, Reading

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


class TaggedParser(Parser):
    """The streaming parser of replies that mark their parts with tags."""

    def _read(self) -> Reading[None]:
        if self._syntax.opening == "reasoning":
            self.section = "reasoning"
            yield from self._opens_reasoning()
            yield from self._reasoning()
        elif self._syntax.opening == "undecided" and (yield from self._opens_reasoning()):
            yield from self._reasoning()
        yield from self._answer()

    def _opens_reasoning(self) -> Reading[bool]:
        """Take an opening tag, if one comes next."""
        start = yield from self._spaces()
        if length := (yield from self._length_of(THINK, start)):
            self._take(start + length)
            self.section = "reasoning"
            yield from self._skip_newlines(1)
        return bool(length)

    def _reasoning(self) -> Reading[None]:
        """A call inside it is only a draft, unless the model ends its reply without closing the tag."""
        while not self.is_done and (symbol := (yield from self._peek())) != FINISH:
            start = int(symbol == "\n")
            if length := (yield from self._length_of(END_THINK, start)):
                self._take(start + length)
                self.section = "framing"
                yield from self._skip_newlines(2)
                return
            if (yield from self._is_last_word(start)) and (yield from self._block(start, False)):
                if (yield from self._peek(end := (yield from self._spaces()))) == FINISH:
                    self._take(end)
                continue
            self._emit("reasoning", self._take())

    def _is_last_word(self, start: int) -> Reading[bool]:
        """Whether a block of JSON opens at `start`, and the model then ends with the reasoning still open."""
        length = (yield from self._opener(start)) if self._syntax.tool_names else 0
        if not length or (yield from self._peek((yield from self._spaces(start + length)))) not in ("{", "["):
            return False
        while (yield from self._peek(start)) != FINISH:
            if (yield from self._length_of(END_THINK, start)):
                return False
            start += 1
        return not self.is_cut_short

    def _skip_newlines(self, most: int) -> Reading[None]:
        for _ in range(most):
            if (yield from self._peek()) == "\n":
                self._take()

    def _answer(self) -> Reading[None]:
        """Whitespace round a block is its framing, unless it is all that parts two pieces of text."""
        syntax = self._syntax
        has_text = False
        after_call = False
        may_be_bare = syntax.parsers.calls.bare and not syntax.has_set_answer
        may_reason = syntax.parsers.reasoning and not syntax.has_set_answer
        while not self.is_done:
            if may_reason and (after_call or not has_text) and (yield from self._opens_reasoning()):
                yield from self._reasoning()
                continue
            if not syntax.tool_names or (has_text and syntax.has_set_answer):
                while (yield from self._peek()) != FINISH:
                    self._emit("content", self._take())
                return
            self.section = "framing" if after_call else "content"
            start = yield from self._spaces()
            if (yield from self._block(start, may_be_bare)):
                after_call = True
                may_be_bare = False
                continue
            finished = (yield from self._peek(start)) == FINISH
            gap = self._take(start)
            self._emit("content", gap if not after_call or (has_text and not finished) else "")
            if finished:
                return
            self._emit("content", self._take())
            has_text = True
            after_call = False
            may_be_bare = False

    def _opener(self, start: int) -> Reading[int]:
        """The length of the marker that opens a block at `start`, or 0."""
        for opener in self._syntax.parsers.calls.openers:
            if length := (yield from self._length_of(opener, start)):
                return length
        return 0

    def _block(self, start: int, may_be_bare: bool) -> Reading[bool]:
        """Read the calls from `start`, if there are any."""
        form = self._syntax.parsers.calls
        length = yield from self._opener(start)
        if not (length or may_be_bare):
            return False
        start = yield from self._past(form.before.strip(), start + length)
        if not (yield from self._call(start)):
            return False
        while not self.is_done:
            start = yield from self._past(form.separator.strip())
            if not (yield from self._call(start)):
                break
        for ending in filter(None, (form.after.strip(), form.closer)) if not self.is_done else ():
            yield from self._skip_ending(ending)
        return True

    def _past(self, punctuation: str, start: int = 0) -> Reading[int]:
        """Past the whitespace from `start`, and past the punctuation and more whitespace if it is there."""
        start = yield from self._spaces(start)
        if punctuation and (yield from self._peek(start)) == punctuation:
            start = yield from self._spaces(start + 1)
        return start

    def _skip_ending(self, ending: str) -> Reading[None]:
        """Or as much of it as there is before the reply ends."""
        end = yield from self._spaces()
        for symbol in [ending] if ending in self._syntax.parsers.markers else ending:
            if (found := (yield from self._peek(end))) == FINISH:
                break
            if found != symbol:
                return
            end += 1
        self._take(end)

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
                yield from self._stream_arguments(members["name"])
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
        self.section = "framing"
        self.num_whole_calls = self.num_whole_calls + 1
        return True

    def _stream_arguments(self, name: str) -> Reading[None]:
        self._open_call(name)
        brackets = _Brackets()
        closer = self._syntax.parsers.calls.closer
        while brackets.admits(symbol := (yield from self._peek())):
            if symbol == "\n" and closer and (yield from self._length_of(closer, 1)):
                return  # No JSON string holds a newline, so a stray quote cannot swallow the next call.
            self._emit("call", self._take())
            if brackets.is_closed_by(symbol):
                self.section = "framing"
                self.num_whole_calls = self.num_whole_calls + 1
                yield from self._skip_idle_members()
                yield from self._skip_ending("}")
                return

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
