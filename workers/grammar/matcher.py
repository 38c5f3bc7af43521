"""One sequence's place in its grammar, and when it may end."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from seriatim.workers.grammar.masks import Mask, clear_bits, has_bit, set_bits
from seriatim.workers.grammar.side_thread import SideThread
from seriatim.workers.protocol.sampling_params import SamplingParams

# Every stream waits while a mask is made, so a sequence gets this much processor time, and this much a token.
ALLOWANCE_S = 1.0
TOKEN_ALLOWANCE_S = 0.01


class GrammarFailure(Exception):
    """The engine cannot go on, because the grammar is too complex for it or the token is not in it."""


class Matcher(ABC):
    """A grammar engine's state for one sequence."""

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


@dataclass(frozen=True, eq=False)
class Grammar:
    """A loaded grammar, which starts matchers."""

    start: Callable[[], Matcher]
    can_stall: bool  # Nothing bounds the time of one mask.


class GrammarFilter:
    """One sequence's grammar mask.

    It catches up with the tokens that it is shown, so a sequence that was preempted needs nothing more.
    """

    def __init__(self, grammar: Grammar, params: SamplingParams, side_thread: SideThread) -> None:
        self._grammar = grammar
        self._params = params
        self._side_thread = side_thread
        self._matcher: Matcher | None = None
        self._num_taken = 0
        self._seconds = 0.0
        self.has_failed = False

    def narrow(self, tokens: Sequence[int], prompt_len: int, mask: Mask) -> None:
        """A grammar that costs too much leaves no token. Each rank judges that by its own clock."""
        allowance = ALLOWANCE_S + TOKEN_ALLOWANCE_S * (len(tokens) - prompt_len)
        fresh = tokens[prompt_len + self._num_taken :]
        try:
            if self._grammar.can_stall:
                own = mask.copy()  # A call that is left behind goes on writing.
                work = partial(self._timed, fresh, own)
                in_time = self._side_thread.run(self._grammar, work, allowance - self._seconds)
                mask[:] = own
            else:
                self._timed(fresh, mask)
                in_time = True
        except GrammarFailure:
            in_time = False
        if not in_time or self._seconds > allowance:
            self.has_failed = True
            mask[:] = 0

    def _timed(self, fresh: Sequence[int], mask: Mask) -> None:
        started = time.thread_time()
        self._narrow(fresh, mask)
        self._seconds += time.thread_time() - started

    def _narrow(self, fresh: Sequence[int], mask: Mask) -> None:
        self._matcher = matcher = self._matcher or self._grammar.start()
        for token in fresh:
            matcher.advance(token)
        self._num_taken += len(fresh)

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
