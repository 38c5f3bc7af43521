"""The bytes that each token stands for."""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from seriatim.workers.errors import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def utf8_decoder() -> codecs.IncrementalDecoder:
    """It holds back an unfinished character, and gives U+FFFD for bytes that can never be one."""
    return codecs.getincrementaldecoder("utf-8")("replace")


@dataclass(frozen=True)
class Vocabulary:
    """Each token's bytes, and which tokens are special."""

    pieces: Sequence[bytes]
    special_ids: frozenset[int] = frozenset()
    # SentencePiece puts a space before the first word, and takes it off again when decoding.
    has_dummy_prefix: bool = False

    def piece(self, token: int) -> bytes:
        """A model's padding ids, past the tokenizer's, stand for nothing."""
        return self.pieces[token] if token < len(self.pieces) else b""

    @cached_property
    def plain_text(self) -> Callable[[int], str | None]:
        """Gives a token's text if it is an ordinary one with only whole characters, and remembers it."""

        @cache
        def text_of(token: int) -> str | None:
            if not 0 <= token < len(self.pieces) or token in self.special_ids:
                return None
            text = self.pieces[token].decode(errors="replace")
            return None if "\ufffd" in text else text

        return text_of

    def decode(self, tokens: Iterable[int]) -> tuple[str, list[int]]:
        """A whole text, control tokens included, and the character at which each token starts."""
        decoder = utf8_decoder()
        length = 0
        parts: list[str] = []
        offsets: list[int] = []
        for token in tokens:
            piece = self.piece(token)
            if self.has_dummy_prefix and not offsets:
                piece = piece.removeprefix(b" ")
            offsets.append(length)
            parts.append(decoder.decode(piece))
            length += len(parts[-1])
        return "".join(parts) + decoder.decode(b"", final=True), offsets


def read_vocabulary(tokenizer: Any) -> Vocabulary:
    """From a `tokenizers.Tokenizer`, whose own decoding loses the bytes of a split character."""
    steps = _steps(json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": None})
    to_bytes = _piece_reader(steps)
    ids = tokenizer.get_vocab(with_added_tokens=True)
    pieces = [b""] * (max(ids.values()) + 1)
    for spelling, token in ids.items():
        pieces[token] = to_bytes(spelling)
    added = tokenizer.get_added_tokens_decoder()
    if any(step["type"] == "ByteLevel" for step in steps):
        for token, entry in added.items():
            pieces[token] = entry.content.encode()
    has_dummy_prefix = any(
        (step["type"] == "Strip" and step["start"] > 0)
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in steps
    )
    return Vocabulary(
        pieces, frozenset(token for token, entry in added.items() if entry.special), has_dummy_prefix
    )


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    return (
        [step for inner in decoder["decoders"] for step in _steps(inner)]
        if "decoders" in decoder
        else [decoder]
    )


def byte_spellings() -> dict[int, str]:
    """In a byte-level vocabulary, printable bytes are themselves, and the rest count up from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    return {byte: chr(byte) for byte in printable} | {byte: chr(0x100 + n) for n, byte in enumerate(others)}


def _piece_reader(steps: list[dict[str, Any]]) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        byte_of = {char: bytes([byte]) for byte, char in byte_spellings().items()}
        return lambda spelling: b"".join(byte_of.get(char) or char.encode() for char in spelling)

    plain = all(step["type"] != "Replace" or "String" in step["pattern"] for step in steps)
    if not plain or not kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        raise StartupError(
            f"the tokenizer's decoder ({', '.join(sorted(map(str, kinds)))}) is not supported; "
            "byte-level and SentencePiece-style tokenizers are"
        )
    swaps = [(step["replacement"], " ") for step in steps if step["type"] == "Metaspace"]
    swaps += [(step["pattern"]["String"], step["content"]) for step in steps if step["type"] == "Replace"]

    def read(spelling: str) -> bytes:
        if "ByteFallback" in kinds and (match := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        for old, new in swaps:
            spelling = spelling.replace(old, new)
        return spelling.encode()

    return read
