"""A grammar as it travels from an ingress to the workers."""

import pickle
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

# With a number after it, the key that names a set in a probe. llguidance lets no free key or string hold it.
SET_NAME = "\x7f"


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
class SetRule:
    """An array with `uniqueItems`."""

    item: str  # The grammar of one, in Lark.
    max_items: float
    has_doubles: bool  # Some of its numbers need not be integers.
    has_free_strings: bool  # Any of its strings can go on for ever, so only a closing quote can repeat one.


@dataclass(frozen=True)
class CompiledGrammar:
    """A grammar that one of the two engines has compiled and serialised."""

    key: str
    engine: Literal["xgrammar", "llguidance"]
    packed: bytes  # Compressed: xgrammar's tables, or the Lark text that llguidance has accepted.
    loaded_bytes: int  # About what it takes in a worker.
    control_ids: tuple[int, ...]  # Those that it names. Every other control token is ruled out.
    can_stall: bool  # Nothing bounds the time of one mask.
    alphabet: Alphabet
    marker_ids: tuple[int, ...] = ()  # Tokens that it names by slot, and never takes as text.
    sets: bytes = b""  # If it has any, compressed: the probe's Lark text, and a rule for each number.
