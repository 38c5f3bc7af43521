"""Replies that mark their reasoning and their blocks of calls, in any of the formats.

The parser looks ahead without taking anything until it knows a call's name and has come to its arguments.
So a block that goes wrong before then is still all there, and is read again as text.
"""

import re
import string
from abc import abstractmethod

from seriatim.cluster.text.parsers.formats import NamedCall
from seriatim.cluster.text.parsers.parser import FINISH, Parser, Reading

_IN_NAMES = frozenset(string.ascii_letters + string.digits + "_.:/-")
_LONGEST_NAME = 300


class TaggedParser(Parser):
    """The streaming parser of replies that mark their parts with tags. A subclass reads one call."""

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
        form = self._syntax.parsers.thoughts
        if length := (yield from self._length_of(form.start, start)):
            self._take(start + length)
            self.section = "reasoning"
            yield from self._skip(form.label)
            yield from self._skip_newlines(1)
        return bool(length)

    def _reasoning(self) -> Reading[None]:
        """A call inside it is only a draft, unless the model ends its reply without closing the tag."""
        form = self._syntax.parsers.thoughts
        while not self.is_done and (symbol := (yield from self._peek())) != FINISH:
            start = int(symbol == "\n")
            if length := (yield from self._length_of(form.end, start)):
                self._take(start + length)
                self.section = "framing"
                yield from self._skip_newlines(len(form.gap) if self._syntax.has_set_answer else 2)
                return
            if (yield from self._is_last_word(start)) and (yield from self._block(start, False)):
                if (yield from self._peek(end := (yield from self._spaces()))) == FINISH:
                    self._take(end)
                continue
            self._emit("reasoning", self._take())

    def _is_last_word(self, start: int) -> Reading[bool]:
        """Whether a block opens at `start`, and the model then ends with the reasoning still open."""
        length = (yield from self._opener(start)) if self._syntax.tool_names else 0
        if not length or not (yield from self._may_be_calls(start + length)):
            return False
        while (yield from self._peek(start)) != FINISH:
            if (yield from self._length_of(self._syntax.parsers.thoughts.end, start)):
                return False
            start += 1
        return not self.is_cut_short

    def _may_be_calls(self, start: int) -> Reading[bool]:
        if call := self._syntax.parsers.calls.call:
            return bool((yield from self._header(call, start)))
        return (yield from self._peek((yield from self._spaces(start)))) in ("{", "[")

    def _skip_newlines(self, most: int) -> Reading[None]:
        for _ in range(most):
            if (yield from self._peek()) == "\n":
                self._take()

    def _answer(self) -> Reading[None]:
        """Whitespace round a block is its framing, unless it is all that parts two pieces of text."""
        syntax = self._syntax
        has_text = False
        after_call = False
        may_be_bare = syntax.parsers.calls.may_be_bare(syntax.has_set_answer)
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
        if form.call and not (yield from self._follow(form.before, start + length))[1]:
            return False  # Prose may begin with a function's name.
        start = yield from self._past(form.before.strip(), start + length)
        if not (yield from self._call(start)):
            return False
        while not self.is_done:
            start = yield from self._past((form.separator or "").strip())
            if not (yield from self._call(start)):
                break
        for ending in filter(None, (form.after.strip(), form.closer)) if not self.is_done else ():
            yield from self._skip(ending)
        return True

    def _past(self, punctuation: str, start: int = 0) -> Reading[int]:
        """Past the whitespace from `start`, and past the punctuation and more whitespace if it is there."""
        start = yield from self._spaces(start)
        if punctuation and (yield from self._peek(start)) == punctuation:
            start = yield from self._spaces(start + 1)
        return start

    def _header(self, call: NamedCall, start: int) -> Reading[tuple[str, int] | None]:
        """The name of the tool whose call begins at `start`, and where its arguments do."""
        start, is_whole = yield from self._follow(call.head, start)
        if not is_whole:
            return None
        name, end = yield from self._word((yield from self._spaces(start)))
        if call.is_numbered:
            name = re.sub(":[0-9]+$", "", name)
        if name not in self._syntax.tool_names:
            return None
        if length := (yield from self._length_of(call.id_marker, end)):
            _, end = yield from self._word(end + length)
        end, is_whole = yield from self._follow(call.neck, end)
        return (name, (yield from self._spaces(end))) if is_whole else None

    def _word(self, start: int) -> Reading[tuple[str, int]]:
        word = ""
        while (
            len(word) < _LONGEST_NAME and (symbol := (yield from self._peek(start + len(word)))) in _IN_NAMES
        ):
            word += symbol
        return word, start + len(word)

    @abstractmethod
    def _call(self, start: int) -> Reading[bool]:
        """Read the call at `start`, if there is one."""
