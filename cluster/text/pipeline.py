"""One choice's text, made one token record at a time: bytes, then UTF-8, then stop strings, then events."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from seriatim.cluster.text.stops import StopMatch, StopMatcher
from seriatim.cluster.text.vocabulary import Vocabulary, utf8_decoder
from seriatim.workers.params import SamplingParams
from seriatim.workers.plan import FinishReason, TokenRecord


@dataclass(frozen=True)
class TextOptions:
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    # The field that gave a constraint. A control token before the end is then one that its grammar names.
    constrained_by: str | None = None


class Token(NamedTuple):
    record: TokenRecord
    piece: bytes  # What it adds to the text: nothing, if it is not printed.
    offset: int  # The character of the choice's text at which it starts.


class Delta(NamedTuple):
    """A step forward in one choice. Its text is that of its tokens, so the two are never out of step."""

    choice: int
    text: str = ""
    tokens: tuple[Token, ...] = ()
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    # Set on a choice's first event, and only there: the prompt's records, if it was scored.
    prompt: tuple[TokenRecord, ...] | None = None


def join(deltas: Iterable[Delta]) -> Delta:
    """All of one choice's events as a single one. A non-streamed reply is made of these."""
    events = list(deltas)
    text, tokens = "".join(e.text for e in events), tuple(token for e in events for token in e.tokens)
    return events[-1]._replace(text=text, tokens=tokens, prompt=events[0].prompt)


class _Held(NamedTuple):
    token: Token
    text: str
    end: int  # The length of the choice's text, up to and with this.
    whole: bool  # It does not end in the middle of a character.


class TextPipeline:
    """A token is held until none of its text can be part of a stop string. Nothing is taken back."""

    def __init__(
        self, choice: int, vocabulary: Vocabulary, options: TextOptions, params: SamplingParams
    ) -> None:
        self._choice, self._vocabulary, self._options, self._params = choice, vocabulary, options, params
        self._decoder, self._stops = utf8_decoder(), StopMatcher(options.stop)
        self._held: deque[_Held] = deque()
        self._length = self._num_records = 0

    def feed(self, record: TokenRecord) -> Delta | None:
        piece = self._piece(record)
        unfinished = self._decoder.getstate()[0]
        text = self._decoder.decode(piece, final=record.finish is not None)
        # Bytes left by earlier tokens may prove to be no character, whose U+FFFD then comes first.
        offset = self._length + bool(unfinished and text[:1] == "\ufffd" and not _continues(piece))
        self._length += len(text)
        whole = not self._decoder.getstate()[0]
        self._held.append(_Held(Token(record, piece, offset), text, self._length, whole))
        self._num_records += 1

        if match := self._stops.feed(text, armed=self._num_records > self._params.min_tokens):
            return self._cut(match)
        if record.finish is not None:
            named = record.finish == "stop" and record.token_id in self._params.stop_token_ids
            return self._release(len(self._held))._replace(
                finish_reason=record.finish, stop_reason=record.token_id if named else None
            )
        count, safe_length = 0, self._stops.safe_length
        for index, held in enumerate(self._held, 1):
            if held.end > safe_length:
                break
            count = index if held.whole else count
        return self._release(count) if count else None

    def _piece(self, record: TokenRecord) -> bytes:
        if record.finish == "stop" and not self._options.include_stop:
            return b""
        named = self._options.constrained_by is not None and record.finish != "stop"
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
        text = "".join(held.text for held in self._held)
        tokens = tuple(held.token for held in self._held if held.token.offset < cut)
        return Delta(self._choice, text[: cut - (self._length - len(text))], tokens, "stop", match.stop)

    def _release(self, count: int) -> Delta:
        released = [self._held.popleft() for _ in range(count)]
        return Delta(
            self._choice, "".join(held.text for held in released), tuple(held.token for held in released)
        )


def _continues(piece: bytes) -> bool:
    return bool(piece) and piece[0] & 0xC0 == 0x80
