"""xgrammar and llguidance behind one interface.

Both see every token as plain bytes, and one token more that stands for the end. Which of the model's tokens
end an answer, and which control tokens may be in it, is thus decided in one place for both.
"""

import zlib
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import numpy as np
import xgrammar

from seriatim.workers.grammar.compiled import Alphabet, CompiledGrammar
from seriatim.workers.grammar.matcher import Grammar, GrammarFailure, Matcher
from seriatim.workers.masks import Mask, mask_of, mask_words

# They bound the work of each mask. xgrammar has no such limits.
LLGUIDANCE_LIMITS = llguidance.LLParserLimits(
    initial_lexer_fuel=5_000_000, step_lexer_fuel=1_000_000, max_items_in_row=10_000, verbose_errors=False
)


class Tables:
    """Each engine's index of an alphabet, built when it is first needed."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet
        pieces, self.control_ids = alphabet.unpack()
        # No text holds the byte 0xFF, and to llguidance it would mark a special token.
        self.pieces = [b"" if 0xFF in piece else piece for piece in pieces]
        self.end = len(pieces)
        text_ids = {token for token, piece in enumerate(self.pieces) if piece} - {*self.control_ids}
        self._text = mask_of(text_ids, self.end)

    @cached_property
    def for_xgrammar(self) -> xgrammar.TokenizerInfo:
        return xgrammar.TokenizerInfo([*self.pieces, b""], stop_token_ids=[self.end])

    @cached_property
    def for_llguidance(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_NoTokenizer(self.pieces)))

    def build_all(self) -> None:
        _ = self.for_xgrammar, self.for_llguidance

    def load(self, compiled: CompiledGrammar) -> Grammar:
        source = zlib.decompress(compiled.packed).decode()
        shared = (self._text | mask_of(compiled.control_ids, self.end), self.end, compiled.control_ids)
        if compiled.engine == "xgrammar":
            tables = xgrammar.CompiledGrammar.deserialize_json(source, self.for_xgrammar)
            return Grammar(lambda: _Xgrammar(xgrammar.GrammarMatcher(tables), *shared), compiled.can_stall)
        fresh = llguidance.LLMatcher(self.for_llguidance, source, log_level=0, limits=LLGUIDANCE_LIMITS)
        return Grammar(lambda: _Llguidance(fresh.deep_copy(), *shared), compiled.can_stall)


@lru_cache(maxsize=1)
def tables_of(alphabet: Alphabet) -> Tables:
    return Tables(alphabet)


class _NoTokenizer:
    """Our grammars force no token, so llguidance has no text to encode."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes]) -> None:
        self.eos_token_id, self.special_token_ids = len(pieces), [len(pieces)]
        self.tokens = [*pieces, b"\xff<end>"]

    def __call__(self, text: bytes) -> list[int]:
        return []


class _EngineMatcher(Matcher):
    def __init__(self, matcher: Any, usable: Mask, end: int, control_ids: tuple[int, ...]) -> None:
        self._matcher, self._usable, self.control_ids = matcher, usable, control_ids
        self._own = np.empty((1, mask_words(end + 1)), np.int32)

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
    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarFailure(self._matcher.get_error())

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def retreat(self) -> None:
        self._matcher.rollback(1)

    def is_complete(self) -> bool:
        return bool(self._matcher.is_accepting())

    def narrow(self, mask: Mask) -> None:
        self._matcher.unsafe_compute_mask_ptr(self._own.ctypes.data, self._own.nbytes)
        self._check()
        self._narrow(mask)
