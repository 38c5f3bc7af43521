"""From rows of logits to token records. Every rank does the same, so no token has to be broadcast."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from seriatim.kernels.interface import NO_TOKEN, Kernels, Logprobs, SamplingState
from seriatim.workers.config import WorkerConfig
from seriatim.workers.masks import mask_words
from seriatim.workers.seats import Seated
from seriatim.workers.staging import IntBuffer

_NO_LOGPROBS = -1


class Sampler:
    def __init__(self, config: WorkerConfig, state: SamplingState, kernels: Kernels) -> None:
        self._state, self._kernels = state, kernels
        rows, vocab_size = config.max_num_seqs, config.spec.vocab_size

        def buffer(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(rows, *shape, dtype=dtype, device=kernels.device)

        self._seats, self._positions, self._known, self._masked_rows, self._num_top = (
            IntBuffer(rows, kernels.device) for _ in range(5)
        )
        self._scores, self._picks = buffer(torch.float32, vocab_size), buffer(torch.int32)
        self._masks = buffer(torch.int32, mask_words(vocab_size))
        self._host_masks = torch.empty_like(self._masks, device="cpu")
        top = min(config.max_logprobs, vocab_size)
        self._logprobs = Logprobs(
            buffer(torch.float32), buffer(torch.int32), buffer(torch.int32, top), buffer(torch.float32, top)
        )

    def sample(self, logits: Tensor, sequences: Sequence[Seated]) -> None:
        """Pick each sequence's next token from its row, and feed it back as the next input."""
        seats = self._seats.fill([seated.admission.seat for seated in sequences])
        positions = self._positions.fill([len(seated.tokens) for seated in sequences])
        scores, picks = self._scores[: len(sequences)], self._picks[: len(sequences)]
        self._kernels.adjust_logits(logits, seats, positions, self._state, scores)
        self._mask(scores, sequences)
        self._kernels.sample(scores, seats, positions, self._state, picks)
        self._state.history[seats, positions] = picks
        self._report(logits, picks, sequences, [seated.params.logprobs for seated in sequences])

    def score(self, logits: Tensor, sequences: Sequence[Seated], tokens: Sequence[int]) -> None:
        """Report prompt tokens. A sequence appears once for each of its rows, in order."""
        wanted = [seated.params.prompt_logprobs for seated in sequences]
        self._report(logits, self._known.fill(tokens), sequences, wanted)

    def _mask(self, scores: Tensor, sequences: Sequence[Seated]) -> None:
        rows: list[int] = []
        for row, seated in enumerate(sequences):
            if seated.filter is not None:
                mask = self._host_masks[len(rows)].numpy()
                seated.filter.fill(seated.tokens, seated.admission.prompt_len, mask)
                rows.append(row)
        if rows:
            masks = self._masks[: len(rows)].copy_(self._host_masks[: len(rows)])
            self._kernels.apply_mask(scores, self._masked_rows.fill(rows), masks)

    def _report(
        self, logits: Tensor, tokens: Tensor, sequences: Sequence[Seated], wanted: Sequence[int | None]
    ) -> None:
        out, count = self._logprobs, len(sequences)
        chosen: list[float] = []
        ranks: list[int] = []
        if any(top is not None for top in wanted):
            num_top = self._num_top.fill([_NO_LOGPROBS if top is None else top for top in wanted])
            self._kernels.logprobs(logits, tokens, num_top, out)
            chosen, ranks = out.chosen[:count].tolist(), out.rank[:count].tolist()
        for row, (seated, token, top) in enumerate(zip(sequences, tokens.tolist(), wanted, strict=True)):
            if seated.finished:
                continue
            if token == NO_TOKEN:
                seated.fail("masked" if logits[row].isfinite().all() else "overflow")
            elif top is None:
                seated.report(token, None, None, ())
            elif not math.isfinite(chosen[row]):
                seated.fail("overflow")
            else:
                best = zip(out.top_ids[row, :top].tolist(), out.top_values[row, :top].tolist(), strict=True)
                seated.report(token, chosen[row], ranks[row], tuple(best))
