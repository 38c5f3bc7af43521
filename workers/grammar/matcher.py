"""One sequence's place in its grammar, and when it may end."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from seriatim.workers.masks import Mask, clear_bits, has_bit, set_bits
from seriatim.workers.params import SamplingParams

# Every stream waits while a mask is made, so a sequence gets this much processor time, and this much a token.
ALLOWANCE_S, TOKEN_ALLOWANCE_S = 1.0, 0.01


class GrammarFailure(Exception):
    """The engine cannot go on, because the grammar is too complex for it or the token is not in it."""


class Matcher(ABC):
    control_ids: tuple[int, ...]  # The control tokens that the grammar names.

    @abstractmethod
    def advance(self, token: int) -> None: ...

    @abstractmethod
    def retreat(self) -> None:
        """Undo the last `advance`."""

    @abstractmethod
    def is_complete(self) -> bool: ...

    @abstractmethod
    def narrow(self, mask: Mask) -> None:
        """Clear every token that cannot come next as text."""


Grammar = Callable[[], Matcher]  # Each call gives a matcher at the start.


class GrammarFilter:
    """It catches up with the tokens that it is shown, so a sequence that was preempted needs nothing more."""

    def __init__(self, grammar: Grammar, params: SamplingParams) -> None:
        self._grammar, self._params = grammar, params
        self._matcher: Matcher | None = None
        self._num_taken = 0
        self._seconds = 0.0
        self.has_failed = False

    @property
    def is_too_slow(self) -> bool:
        return self._seconds > ALLOWANCE_S + TOKEN_ALLOWANCE_S * self._num_taken

    def narrow(self, tokens: Sequence[int], prompt_len: int, mask: Mask) -> None:
        started = time.thread_time()
        try:
            self._narrow(tokens, prompt_len, mask)
        except GrammarFailure:
            self.has_failed, mask[:] = True, 0
        self._seconds += time.thread_time() - started

    def _narrow(self, tokens: Sequence[int], prompt_len: int, mask: Mask) -> None:
        self._matcher = matcher = self._matcher or self._grammar()
        for token in tokens[prompt_len + self._num_taken :]:
            matcher.advance(token)
        self._num_taken = len(tokens) - prompt_len

        ends = [token for token in self._params.end_token_ids if has_bit(mask, token)]
        matcher.narrow(mask)
        spelt = [token for token in ends if token in matcher.control_ids and has_bit(mask, token)]
        clear_bits(mask, ends)
        if not matcher.is_complete():
            ends = [token for token in spelt if _completes(matcher, token)]
        # min_tokens and ignore_eos hold an end back only while the grammar has somewhere else to go.
        wanted = [token for token in ends if self._params.may_end(token, self._num_taken)]
        set_bits(mask, wanted if wanted or not ends or mask.any() else ends)


def _completes(matcher: Matcher, token: int) -> bool:
    matcher.advance(token)
    complete = matcher.is_complete()
    matcher.retreat()
    return complete
