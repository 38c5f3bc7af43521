"""One choice's text, made one token record at a time: bytes, UTF-8, stop strings, a parser, events."""

from collections import deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from seriatim.cluster.text.parsers.config import Syntax
from seriatim.cluster.text.parsers.parser import FINISH, Parser, Part, Section, merged
from seriatim.cluster.text.parsers.selection import make_parser
from seriatim.cluster.text.stops import StopMatch, StopMatcher
from seriatim.cluster.text.vocabulary import Vocabulary, utf8_decoder
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import FinishReason, TokenRecord


@dataclass(frozen=True)
class TextOptions:
    """The request's fields that shape its text."""

    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    # The field that gave a constraint. A control token before the end is then one that its grammar names.
    constrained_by: str | None = None
    syntax: Syntax | None = None  # With none, all the text is content.


class Token(NamedTuple):
    """One token record, with its place in the text."""

    record: TokenRecord
    piece: bytes  # What it adds to the text: nothing, if it is not printed.
    offset: int  # The character of the choice's text at which it starts.
    section: Section = "content"


class Delta(NamedTuple):
    """A step forward in one choice. With no parser its text is that of its tokens, and a parser may lag."""

    choice: int
    text: str = ""  # Of the content.
    tokens: tuple[Token, ...] = ()
    finish_reason: FinishReason | Literal["tool_calls", "abort"] | None = None
    stop_reason: str | int | None = None
    # Set on a choice's first event, and only there: the prompt's records, if it was scored.
    prompt: tuple[TokenRecord, ...] | None = None
    parts: tuple[Part, ...] | None = None  # What a parser made of it, the content too.
    is_cut: bool = False  # The text ended the choice, and the model does not know.


Events = AsyncGenerator[list[Delta], None]


def join(deltas: Iterable[Delta]) -> Delta:
    """All of one choice's events as a single one. A non-streamed reply is made of these."""
    events = list(deltas)
    text = "".join(e.text for e in events)
    tokens = tuple(token for e in events for token in e.tokens)
    parts = None if events[-1].parts is None else merged(part for e in events for part in e.parts or ())
    return events[-1]._replace(text=text, tokens=tokens, prompt=events[0].prompt, parts=parts)


_new = tuple.__new__  # A named tuple's own constructor is Python code.


class _Held(NamedTuple):
    token: Token
    text: str
    end: int  # The length of the choice's text, up to and with this.
    whole: bool  # It does not end in the middle of a character.


class TextPipeline:
    """Turns one choice's token records into events.

    A token is held until none of its text can be part of a stop string. Nothing is taken back.
    """

    def __init__(
        self, choice: int, vocabulary: Vocabulary, options: TextOptions, params: SamplingParams
    ) -> None:
        self._choice = choice
        self._vocabulary = vocabulary
        self._options = options
        self._params = params
        self._decoder = utf8_decoder()
        self._stops = StopMatcher(options.stop)
        self._held: deque[_Held] = deque()
        self._length = self._num_records = 0
        self._markers: dict[int, str] = {}
        self._parser: Parser | None = None
        if syntax := options.syntax:
            self._markers = {token: marker for marker, token in syntax.parsers.markers.items()}
            unprinted = self._markers.keys() & vocabulary.special_ids if options.skip_special_tokens else ()
            self._parser = make_parser(syntax, frozenset(map(self._markers.__getitem__, unprinted)))

    def feed_plain(self, records: Sequence[TokenRecord]) -> list[Delta]:
        """`feed` for as many leading records as need no holding and end nothing, which is the usual case."""
        if self._held or self._parser or self._options.stop:
            return []
        text_of = self._vocabulary.plain_text
        deltas = []
        for record in records:
            if record.finish or (text := text_of(record.token_id)) is None:
                break
            token = _new(Token, (record, self._vocabulary.pieces[record.token_id], self._length, "content"))
            deltas.append(_new(Delta, (self._choice, text, (token,), None, None, None, None, False)))
            self._length += len(text)
        self._num_records += len(deltas)
        self._stops.feed("".join([delta.text for delta in deltas]), False)  # It keeps the length too.
        return deltas

    def feed(self, record: TokenRecord) -> Delta | None:
        piece = self._piece(record)
        unfinished = self._decoder.getstate()[0]
        text = self._decoder.decode(
            piece, final=record.finish is not None or record.token_id in self._markers
        )
        # Bytes left by earlier tokens may prove to be no character, whose U+FFFD then comes first.
        offset = self._length + bool(unfinished and text[:1] == "\ufffd" and not _continues(piece))
        self._length += len(text)
        whole = not self._decoder.getstate()[0]
        self._num_records += 1
        token = Token(record, piece, offset)
        match = self._stops.feed(text, self._num_records > self._params.min_tokens)

        self._held.append(_Held(token, text, self._length, whole))
        if match:
            return self._cut(match)
        if record.finish is not None:
            named = record.finish == "stop" and record.token_id in self._params.stop_token_ids
            ending = Delta(
                self._choice, finish_reason=record.finish, stop_reason=record.token_id if named else None
            )
            return self._release(self._held, ending)
        count = 0
        safe_length = self._stops.safe_length
        for index, held in enumerate(self._held, 1):
            if held.end > safe_length:
                break
            count = index if held.whole else count
        return self._release([self._held.popleft() for _ in range(count)]) if count else None

    def abort(self) -> Delta:
        """End the choice where it stands, with all that is held."""
        return self._release(self._held, Delta(self._choice, finish_reason="abort", is_cut=True))

    def _piece(self, record: TokenRecord) -> bytes:
        if record.finish == "stop" and not self._options.include_stop:
            return b""
        named = self._options.constrained_by is not None and record.finish != "stop"
        named &= record.token_id not in self._markers
        if (
            self._options.skip_special_tokens
            and not named
            and record.token_id in self._vocabulary.special_ids
        ):
            return b""
        return self._vocabulary.piece(record.token_id)

    def _cut(self, match: StopMatch) -> Delta:
        """End the text at the stop. Tokens that start at the cut or after it go with the text they held."""
        cut = match.end if self._options.include_stop else match.start
        kept = [
            held._replace(text=held.text[: max(0, len(held.text) - (held.end - cut))]) for held in self._held
        ]
        ending = Delta(self._choice, finish_reason="stop", stop_reason=match.stop, is_cut=True)
        return self._release(kept, ending, sum(held.token.offset < cut for held in kept))

    def _release(self, held: Sequence[_Held], ending: Delta | None = None, count: int | None = None) -> Delta:
        """All the text, and the first `count` tokens. Broken bytes show only in a later token's text."""
        delta = ending or Delta(self._choice)
        listed = held[:count] if count is not None else held
        if self._parser is None:
            return delta._replace(
                text="".join(each.text for each in held), tokens=tuple(each.token for each in listed)
            )
        tail = "".join(each.text for each in held[len(listed) :]) if count is not None else ""
        return self._parse(self._parser, listed, tail, delta)

    def _parse(self, parser: Parser, held: Sequence[_Held], tail: str, delta: Delta) -> Delta:
        tokens = list[Token]()
        parts = list[Part]()
        for token, text, *_ in held:
            before = parser.section
            marker = self._markers.get(token.record.token_id)
            is_marker = marker and text.endswith(spelling := token.piece.decode())  # Unless a stop cut it.
            parts += (own := parser.feed([*text.removesuffix(spelling), str(marker)] if is_marker else text))
            section = parser.section if parser.is_holding or not text else "framing"
            kinds = {part.kind for part in own}
            section = "content" if "content" in kinds else section
            is_reasoning = "reasoning" in (before, parser.section, *kinds)
            tokens.append(token._replace(section="reasoning" if is_reasoning else section))
            if parser.is_done and token.record.finish is None:
                delta = Delta(self._choice, finish_reason="stop", is_cut=True)
                tail = ""
                break
        if delta.finish_reason is not None:
            parser.is_cut_short = delta.is_cut or delta.finish_reason == "length"
            parts += (last := parser.feed([*tail, FINISH]))
            if tokens and any(part.kind == "reasoning" for part in last):
                tokens[-1] = tokens[-1]._replace(section="reasoning")
            if parser.num_whole_calls < parser.num_calls and delta.finish_reason != "abort":
                delta = delta._replace(finish_reason="length")
            elif parser.is_done or (parser.num_calls and delta.finish_reason == "stop"):
                delta = delta._replace(finish_reason="tool_calls")
        text = "".join(part.text for part in parts if part.kind == "content")
        return delta._replace(text=text, tokens=tuple(tokens), parts=merged(parts))


def _continues(piece: bytes) -> bool:
    return bool(piece) and piece[0] & 0xC0 == 0x80
