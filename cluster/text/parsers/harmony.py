"""gpt-oss's replies: messages, each with a header that names its channel and perhaps a recipient."""

import re

from seriatim.cluster.text.parsers.config import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, RETURN, START
from seriatim.cluster.text.parsers.parser import FINISH, Parser, Reading, Section

RECIPIENT_PREFIX = "functions."
_ENDS = (END, CALL, RETURN)
_MOST_HEADER_SYMBOLS = 256
# In a header, markers stand as characters that no decoded text can hold.
_STAND_INS = {CHANNEL: "\ud800", CONSTRAIN: "\ud801"}
_RECIPIENT = "to=([^\\s\ud800\ud801]+)"
_CHANNEL = "\ud800(analysis|commentary|final)"
# The model puts these in either order, and sometimes repeats the channel.
_ADDRESS = f"(?: *(?:{_RECIPIENT}(?=[ \ud800\ud801]|$)|{_CHANNEL}))*"
_HEADER = re.compile(f"(?:assistant)?{_ADDRESS}(?: *\ud801 *\\w+| (?:json|code))? *")
_PLAIN_HEADERS = [
    role + channel
    for role in ("", "assistant")
    for channel in (" to=", "\ud800analysis", "\ud800commentary to=", "\ud800final \ud801json")
]


class HarmonyParser(Parser):
    """The streaming parser of harmony messages."""

    def _read(self) -> Reading[None]:
        self._seen: set[Section] = set()
        self._is_in_reasoning = False  # The last message was reasoning, and had no end.
        if self._syntax.opening == "answer":
            yield from self._body("content")
        while not self.is_done:
            self.section = "framing"
            while (symbol := (yield from self._peek())) in (START, *_ENDS):
                self._take()
            if symbol == FINISH:
                return
            yield from self._message()

    def _message(self) -> Reading[None]:
        header = ""
        length = 0
        while (symbol := (yield from self._peek(length))) not in (MESSAGE, START, FINISH, *_ENDS):
            header = header + _STAND_INS.get(symbol, symbol)
            length = length + 1
            could_be_one = "\ud800" in header or "to=" in header or _begins_plainly(header)
            if symbol == "\n" or length > _MOST_HEADER_SYMBOLS or not could_be_one:
                break
        if symbol == FINISH and (_begins_plainly(header) or self._begins_a_call(header)):
            self._take(length)  # Cut short, and it has said nothing yet.
            return

        found = _HEADER.fullmatch(header)
        recipients = set(re.findall(_RECIPIENT, header))
        if symbol == FINISH and found and recipients:
            self._take(length)
            return
        kind = self._kind_of(header, bool(recipients))
        if symbol != MESSAGE or not found:
            yield from self._body(kind, self._take(length))
            return
        self._take(length + 1)
        name = recipients.pop().removeprefix(RECIPIENT_PREFIX) if len(recipients) == 1 else None
        if name is None or name not in self._syntax.tool_names:
            yield from self._body(kind)
            return
        self._open_call(name)
        is_empty = (yield from self._peek()) in _ENDS
        if (yield from self._body("call", "{}" if is_empty else "")) in _ENDS:
            self.num_whole_calls += 1

    def _kind_of(self, header: str, has_recipient: bool) -> Section:
        """Of a message that is no call. Only what is plainly meant for the user is content."""
        channels = re.findall("\ud800 *([a-z]+)", header.lower())
        if channels and channels[-1].startswith("final"):
            return "content"
        if has_recipient or (self._is_in_reasoning and not channels):
            return "reasoning"
        return "content" if all(each.startswith("commentary") for each in channels) else "reasoning"

    def _begins_a_call(self, header: str) -> bool:
        return any(
            f"{role}{address} {kind}".startswith(header)
            for name in self._syntax.tool_names
            for to in [f" to={RECIPIENT_PREFIX}{name}"]
            for role in ("", "assistant")
            for address in (f"\ud800commentary{to}", f"{to}\ud800commentary")
            for kind in ("\ud801json", "json")
        )

    def _body(self, kind: Section, text: str = "") -> Reading[str]:
        """Up to the symbol that ends it, which is returned. A newline parts two of one kind."""
        gap = "\n" if kind in self._seen else ""
        self.section = kind
        while True:
            if text:
                self._emit(kind, gap + text)
                self._seen |= {kind} - {"call"}
                gap = ""
            if (symbol := (yield from self._peek())) in (START, CHANNEL, FINISH, *_ENDS):
                self._is_in_reasoning = kind == "reasoning" and symbol not in _ENDS
                return symbol
            text = self._take()


def _begins_plainly(header: str) -> bool:
    return any(plain.startswith(header) for plain in _PLAIN_HEADERS)
