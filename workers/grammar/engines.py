"""xgrammar and llguidance behind one interface.

Both see every token as plain bytes, and one token more that stands for the end. Which of the model's tokens
end an answer, and which control tokens may be in it, is thus decided in one place for both. After it,
llguidance has a few slots: special tokens that stand for whichever tokens a grammar uses as markers.
"""

import pickle
import zlib
from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from typing import Any

import llguidance
import numpy as np
import xgrammar

from seriatim.workers.grammar.masks import Mask, clear_bits, has_bit, mask_of, mask_words, set_bits
from seriatim.workers.grammar.matcher import Grammar, GrammarFailure, Matcher
from seriatim.workers.grammar.unique import Pieces, UniqueMatcher
from seriatim.workers.protocol.grammar import Alphabet, CompiledGrammar

# They bound the work of each mask. xgrammar has no such limits.
LLGUIDANCE_LIMITS = llguidance.LLParserLimits(
    initial_lexer_fuel=5_000_000, step_lexer_fuel=1_000_000, max_items_in_row=10_000, verbose_errors=False
)
_NUM_SLOTS = 8
FIRST_BYTE_SLOT = 257  # Where the tokens are single bytes.


class Tables:
    """Each engine's index of an alphabet, built when it is first needed."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet
        pieces, self.control_ids = alphabet.unpack()
        # No text holds the byte 0xFF, and to llguidance it would mark a special token.
        self.pieces = [b"" if 0xFF in piece else piece for piece in pieces]
        self.end = len(pieces)
        self.first_slot = len(pieces) + 1
        text_ids = {token for token, piece in enumerate(self.pieces) if piece} - {*self.control_ids}
        self._text = mask_of(text_ids, self.end)

    @cached_property
    def for_xgrammar(self) -> xgrammar.TokenizerInfo:
        return xgrammar.TokenizerInfo([*self.pieces, b""], stop_token_ids=[self.end])

    @cached_property
    def for_llguidance(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_NoTokenizer(self.pieces)))

    @cached_property
    def for_sets(self) -> Pieces:
        return Pieces(self.pieces)

    def build_all(self) -> None:
        _ = self.for_xgrammar, self.for_llguidance

    def load(self, compiled: CompiledGrammar) -> Grammar:
        source = zlib.decompress(compiled.packed).decode()
        usable = self._text | mask_of(compiled.control_ids, self.end)
        named = compiled.control_ids
        if compiled.engine == "xgrammar":
            tables = xgrammar.CompiledGrammar.deserialize_json(source, self.for_xgrammar)
            shared = (usable, self.first_slot, named)
            return Grammar(lambda: _Xgrammar(xgrammar.GrammarMatcher(tables), *shared), compiled.can_stall)
        fresh = llguidance.LLMatcher(self.for_llguidance, source, log_level=0, limits=LLGUIDANCE_LIMITS)
        slots = {token: slot for slot, token in enumerate(compiled.marker_ids, self.first_slot)}
        clear_bits(usable, slots)
        shared = (usable, self.first_slot + _NUM_SLOTS, (*named, *slots))

        def start() -> Matcher:
            return _Llguidance(fresh.deep_copy(), *shared, slots)

        return Grammar(self._with_sets(start, compiled) if compiled.sets else start, compiled.can_stall)

    def _with_sets(self, start: Callable[[], Matcher], compiled: CompiledGrammar) -> Callable[[], Matcher]:
        source, rules = pickle.loads(zlib.decompress(compiled.sets))
        pieces = self.for_sets
        probe = byte_matcher(source)
        items = [(rule, byte_matcher(rule.item)) for rule in rules]
        slots = {token: slot for slot, token in enumerate(compiled.marker_ids, FIRST_BYTE_SLOT)}
        return lambda: UniqueMatcher(start(), pieces, slots, probe, items)


@lru_cache(maxsize=1)
def tables_of(alphabet: Alphabet) -> Tables:
    return Tables(alphabet)


def byte_matcher(lark: str) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(_byte_tokenizer(), lark, log_level=0, limits=LLGUIDANCE_LIMITS)


@cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    return Tables(Alphabet.of([bytes([byte]) for byte in range(256)], ())).for_llguidance


class _NoTokenizer:
    """Our grammars force no token, so llguidance has no text to encode."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes]) -> None:
        self.tokens = [*pieces, b"\xff<end>", *(b"\xff<slot %d>" % slot for slot in range(_NUM_SLOTS))]
        self.eos_token_id = len(pieces)
        self.special_token_ids = list(range(len(pieces), len(self.tokens)))

    def __call__(self, text: bytes) -> list[int]:
        return []


class _EngineMatcher(Matcher):
    def __init__(self, matcher: Any, usable: Mask, num_tokens: int, control_ids: tuple[int, ...]) -> None:
        self._matcher = matcher
        self._usable = usable
        self.control_ids = control_ids
        self._own = np.empty((1, mask_words(num_tokens)), np.int32)

    def _narrow(self, mask: Mask) -> None:
        known = len(self._usable)
        mask[:known] &= self._own[0, :known] & self._usable
        mask[known:] = 0


class _Xgrammar(_EngineMatcher):
    def advance(self, token: int) -> None:
        try:
            taken = self._matcher.accept_token(token)
        except RuntimeError as error:
            raise GrammarFailure(str(error)) from None
        if not taken:
            raise GrammarFailure(f"the grammar does not take the token {token}")

    def retreat(self) -> None:
        self._matcher.rollback(1)

    def is_complete(self) -> bool:
        return bool(self._matcher.is_completed())

    def narrow(self, mask: Mask) -> None:
        try:
            self._matcher.fill_next_token_bitmask(self._own)
        except RuntimeError as error:
            raise GrammarFailure(str(error)) from None
        self._narrow(mask)


class _Llguidance(_EngineMatcher):
    def __init__(
        self, matcher: Any, usable: Mask, num_tokens: int, control_ids: tuple[int, ...], slots: dict[int, int]
    ) -> None:
        super().__init__(matcher, usable, num_tokens, control_ids)
        self._slots = slots

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarFailure(self._matcher.get_error())

    def advance(self, token: int) -> None:
        self._matcher.consume_token(self._slots.get(token, token))
        self._check()

    def retreat(self) -> None:
        self._matcher.rollback(1)

    def is_complete(self) -> bool:
        return bool(self._matcher.is_accepting())

    def narrow(self, mask: Mask) -> None:
        self._matcher.unsafe_compute_mask_ptr(self._own.ctypes.data, self._own.nbytes)
        self._check()
        markers = [t for t, slot in self._slots.items() if has_bit(mask, t) and has_bit(self._own[0], slot)]
        self._narrow(mask)
        if markers:
            set_bits(mask, markers)
