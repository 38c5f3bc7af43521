"""Which tokens a sequence may pick next, as a bitmask."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from seriatim.workers.protocol.sampling_params import SamplingParams

Mask = npt.NDArray[np.int32]


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def mask_of(tokens: Iterable[int], vocab_size: int) -> Mask:
    allowed = np.zeros(32 * mask_words(vocab_size), np.bool_)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


def has_bit(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def set_bits(mask: Mask, tokens: Iterable[int]) -> None:
    bits = mask.data.cast("B")
    for token in tokens:
        bits[token >> 3] |= 1 << (token & 7)


def clear_bits(mask: Mask, tokens: Iterable[int]) -> None:
    bits = mask.data.cast("B")
    for token in tokens:
        bits[token >> 3] &= 0xFF ^ 1 << (token & 7)


@lru_cache(maxsize=16)  # A request's choices all ask for the same.
def _tables(
    allowed_ids: tuple[int, ...] | None, bad_words: tuple[tuple[int, ...], ...], vocab_size: int
) -> tuple[Mask, dict[int, list[tuple[list[int], int]]]]:
    """What is allowed anywhere, and each longer bad word's lead and last token, by the lead's own last."""
    allowed = ~mask_of((), vocab_size) if allowed_ids is None else mask_of(allowed_ids, vocab_size)
    endings: dict[int, list[tuple[list[int], int]]] = {}
    for *lead, last in bad_words:
        if lead:
            endings.setdefault(lead[-1], []).append((lead, last))
        else:
            clear_bits(allowed, [last])
    return allowed, endings


class TokenFilter:
    """The mask of allowed_token_ids, bad_words and min_tokens.

    A pure function of the parameters and the tokens so far, so preemption has nothing to restore.
    """

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        self._params = params
        self._allowed, self._endings = _tables(params.allowed_token_ids, params.bad_words, vocab_size)

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        listed = params.allowed_token_ids is not None or bool(params.bad_words)
        return listed or params.min_tokens > 0 or params.grammar is not None

    def fill(self, tokens: Sequence[int], prompt_len: int, out: Mask) -> None:
        params = self._params
        num_output = len(tokens) - prompt_len
        out[:] = self._allowed
        if num_output < params.min_tokens and params.grammar is None:  # A grammar may have to end sooner.
            clear_bits(out, params.end_token_ids)
        if endings := self._endings.get(tokens[-1]):
            fitting = ((lead, last) for lead, last in endings if len(lead) <= num_output)
            clear_bits(out, (last for lead, last in fitting if tokens[-len(lead) :] == lead))
