"""A grammar as it travels from an ingress to the workers."""

import pickle
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Alphabet:
    """The tokens that grammars are matched against, packed so that sending them costs little."""

    packed: bytes

    @staticmethod
    def of(pieces: Sequence[bytes], control_ids: Iterable[int]) -> "Alphabet":
        controls = sorted(token for token in control_ids if token < len(pieces))
        return Alphabet(zlib.compress(pickle.dumps((list(pieces), controls)), 1))

    def unpack(self) -> tuple[list[bytes], list[int]]:
        pieces, control_ids = pickle.loads(zlib.decompress(self.packed))
        return pieces, control_ids


@dataclass(frozen=True)
class CompiledGrammar:
    key: str
    engine: Literal["xgrammar", "llguidance"]
    packed: bytes  # Compressed: xgrammar's tables, or the Lark text that llguidance has accepted.
    loaded_bytes: int  # About what it takes in a worker.
    control_ids: tuple[int, ...]  # Those that it names. Every other control token is ruled out.
    can_stall: bool  # Nothing bounds the time of one mask.
    alphabet: Alphabet
    marker_ids: tuple[int, ...] = ()  # Tokens that it names by slot, and never takes as text.
