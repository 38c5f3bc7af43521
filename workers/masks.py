"""Which tokens a sequence may pick next, as a bitmask."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from seriatim.workers.params import SamplingParams

Mask = npt.NDArray[np.int32]


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class TokenFilter:
    """A pure function of the parameters and the tokens so far, so preemption has nothing to restore."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        self._params = params
        allowed = np.full(32 * mask_words(vocab_size), params.allowed_token_ids is None)
        allowed[list(params.allowed_token_ids or ())] = True
        self._allowed = np.packbits(allowed, bitorder="little")

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return params.allowed_token_ids is not None or bool(params.bad_words) or params.min_tokens > 0

    def fill(self, tokens: Sequence[int], prompt_len: int, out: Mask) -> None:
        params, num_output = self._params, len(tokens) - prompt_len
        banned = list(params.stop_token_ids | params.eos_token_ids) if num_output < params.min_tokens else []
        for *lead, last in params.bad_words:
            if len(lead) <= num_output and tokens[len(tokens) - len(lead) :] == lead:
                banned.append(last)
        bits = out.view(np.uint8)
        bits[:] = self._allowed
        for token in banned:
            bits[token >> 3] &= 0xFF ^ 1 << (token & 7)
