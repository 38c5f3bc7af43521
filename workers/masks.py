"""Which tokens a sequence may pick next, as a bitmask."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from seriatim.workers.params import SamplingParams

Mask = npt.NDArray[np.int32]


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def _clear(bits: npt.NDArray[np.uint8], tokens: Iterable[int]) -> None:
    for token in tokens:
        bits[token >> 3] &= 0xFF ^ 1 << (token & 7)


@lru_cache(maxsize=16)  # A request's choices all ask for the same.
def _tables(
    allowed_ids: tuple[int, ...] | None, bad_words: tuple[tuple[int, ...], ...], vocab_size: int
) -> tuple[npt.NDArray[np.uint8], dict[int, list[tuple[list[int], int]]]]:
    """What is allowed anywhere, and each longer bad word's lead and last token, by the lead's own last."""
    allowed = np.full(32 * mask_words(vocab_size), allowed_ids is None)
    allowed[list(allowed_ids or ())] = True
    endings: dict[int, list[tuple[list[int], int]]] = {}
    for *lead, last in bad_words:
        if lead:
            endings.setdefault(lead[-1], []).append((lead, last))
        else:
            allowed[last] = False
    return np.packbits(allowed, bitorder="little"), endings


class TokenFilter:
    """A pure function of the parameters and the tokens so far, so preemption has nothing to restore."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        self._params = params
        self._allowed, self._endings = _tables(params.allowed_token_ids, params.bad_words, vocab_size)

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return params.allowed_token_ids is not None or bool(params.bad_words) or params.min_tokens > 0

    def fill(self, tokens: Sequence[int], prompt_len: int, out: Mask) -> None:
        params, num_output = self._params, len(tokens) - prompt_len
        bits = out.view(np.uint8)
        bits[:] = self._allowed
        if num_output < params.min_tokens:
            _clear(bits, params.stop_token_ids | params.eos_token_ids)
        endings = self._endings.get(tokens[-1], ())
        _clear(
            bits, (last for lead, last in endings if len(lead) <= num_output and tokens[-len(lead) :] == lead)
        )
