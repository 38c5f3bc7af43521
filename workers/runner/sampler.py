"""The sampler. Every rank does the same, so no token has to be broadcast."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.interface import NO_TOKEN, Logprobs, SamplingState
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Array, Device, Download
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.grammar.masks import mask_words
from seriatim.workers.runner.sequence_states import SequenceState
from seriatim.workers.runner.staging import IntBuffer

_NO_LOGPROBS = -1
_MOST_ON_DEVICE = 64  # More alternatives, or chosen ones, are picked out of the row on the host.


@dataclass(frozen=True)
class _Report:
    sequences: Sequence[SequenceState]
    wanted: Sequence[int | None]
    logits: Tensor
    download: Download  # The tokens, then the fields of Logprobs if any row wants them.
    listed: dict[int, tuple[int, ...]]  # The rows whose alternatives the host picks, with any chosen ids.
    whole_rows: Download | None


class Sampler:
    """Turns rows of logits into token records.

    `score` and `sample` only launch work. Their records reach the sequences at the next `settle`.
    """

    def __init__(
        self, config: WorkerConfig, state: SamplingState, device: Device, ranks: Communicator
    ) -> None:
        self._ranks = ranks
        self._processed = config.processed_logprobs
        self._state = state
        self._device = device
        self._kernels = device.kernels
        rows = config.max_num_seqs
        vocab_size = config.spec.vocab_size

        def buffer(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(rows, *shape, dtype=dtype, device=device.kernels.device)

        self._seq_indices, self._positions, self._known, self._masked_rows, self._num_top = (
            IntBuffer(rows, device) for _ in range(5)
        )
        self._scores = buffer(torch.float32, vocab_size)
        self._picks = buffer(torch.int32)
        self._all_picks = buffer(torch.int32, ranks.size).view(-1)
        self._masks = buffer(torch.int32, mask_words(vocab_size))
        self._host_masks = np.empty(self._masks.shape, np.int32)
        top = max(1, min(config.max_logprobs, vocab_size, _MOST_ON_DEVICE))
        self._logprobs = Logprobs(
            buffer(torch.float32), buffer(torch.int32), buffer(torch.int32, top), buffer(torch.float32, top)
        )
        self._reports: list[_Report] = []

    def sample(self, logits: Tensor, sequences: Sequence[SequenceState]) -> None:
        """Pick each sequence's next token, and feed it back. The logits must stand until `settle`."""
        seq_indices = self._seq_indices.fill([seq.new_seq.seq_index for seq in sequences])
        positions = self._positions.fill([len(seq.tokens) for seq in sequences])
        scores = self._scores[: len(sequences)]
        picks = self._picks[: len(sequences)]
        self._kernels.adjust_logits(logits, seq_indices, positions, self._state, scores)
        self._mask(scores, sequences)
        wanted = [seq.params.logprobs for seq in sequences]
        rewrite = self._processed and any(top is not None for top in wanted)
        self._kernels.sample(scores, seq_indices, positions, self._state, picks, rewrite)
        if self._ranks.size > 1 and any(seq.grammar for seq in sequences):
            # The picks are equal, unless a rank gave up on a slow grammar. Its NO_TOKEN is then the least.
            gathered = self._all_picks[: self._ranks.size * len(picks)].view(self._ranks.size, -1)
            self._ranks.all_gather(picks, gathered)
            torch.amin(gathered, 0, out=picks)
        self._state.history[seq_indices, positions] = picks
        self._fetch(logits, scores if rewrite else logits, picks, sequences, wanted, are_sampled=True)

    def score(self, logits: Tensor, sequences: Sequence[SequenceState], tokens: Sequence[int]) -> None:
        """Report prompt tokens. A sequence appears once for each of its rows, in order."""
        wanted = [seq.params.prompt_logprobs for seq in sequences]
        self._fetch(logits, logits, self._known.fill(tokens), sequences, wanted)

    def settle(self) -> None:
        reports = self._reports
        self._reports = []
        for report in reports:
            self._record(report)

    def _mask(self, scores: Tensor, sequences: Sequence[SequenceState]) -> None:
        rows: list[int] = []
        vocab_size = 0
        for row, seq in enumerate(sequences):
            if seq.filter is None:
                continue
            mask = self._host_masks[len(rows)]
            prompt_len = seq.new_seq.prompt_len
            seq.filter.fill(seq.tokens, prompt_len, mask)
            if seq.grammar is not None:
                seq.grammar.narrow(seq.tokens, prompt_len, mask)
            rows.append(row)
            vocab_size = max(vocab_size, seq.params.vocab_limit or scores.shape[1])
        if rows:
            masks = self._device.upload(self._host_masks[: len(rows)], self._masks[: len(rows)])
            self._kernels.apply_mask(scores, self._masked_rows.fill(rows), masks, vocab_size)

    def _fetch(
        self,
        logits: Tensor,
        scores: Tensor,
        tokens: Tensor,
        sequences: Sequence[SequenceState],
        wanted: Sequence[int | None],
        are_sampled: bool = False,
    ) -> None:
        """Logprobs come from the scores. The logits are kept to tell why a row has no token."""
        out = self._logprobs
        results = [tokens]
        listed: dict[int, tuple[int, ...]] = {}
        if any(top is not None for top in wanted):
            for row, (seq, top) in enumerate(zip(sequences, wanted, strict=True)):
                chosen = seq.params.logprob_token_ids if are_sampled else ()
                if top is not None and (chosen or top > _MOST_ON_DEVICE):
                    listed[row] = chosen
            num_top = self._num_top.fill(
                [
                    _NO_LOGPROBS if top is None else 1 if row in listed else top
                    for row, top in enumerate(wanted)
                ]
            )
            self._kernels.logprobs(scores, tokens, num_top, out)
            results += (field[: len(tokens)] for field in (out.chosen, out.rank, out.top_ids, out.top_values))
        whole_rows = self._device.download(*(scores[row] for row in listed)) if listed else None
        self._reports.append(
            _Report(sequences, wanted, logits, self._device.download(*results), listed, whole_rows)
        )

    def _record(self, report: _Report) -> None:
        tokens, *logprobs = report.download()
        whole_rows = dict(zip(report.listed, report.whole_rows(), strict=True)) if report.whole_rows else {}
        for row, (seq, token, top) in enumerate(
            zip(report.sequences, tokens.tolist(), report.wanted, strict=True)
        ):
            if seq.finished:
                continue
            if token == NO_TOKEN and seq.grammar is not None and seq.grammar.has_failed:
                seq.fail("grammar")
            elif token == NO_TOKEN:
                (logits,) = self._device.download(report.logits[row])()
                seq.fail("masked" if np.isfinite(logits).all() else "overflow")
            elif top is None:
                seq.report(token, None, None, ())
            else:
                chosen, rank, top_ids, top_values = (field[row] for field in logprobs)
                if math.isfinite(chosen) and row in whole_rows:
                    others = _alternatives(whole_rows[row], top_values[0], top, report.listed[row])
                    seq.report(token, float(chosen), int(rank), *others)
                elif math.isfinite(chosen):
                    best = zip(top_ids[:top].tolist(), top_values[:top].tolist(), strict=True)
                    seq.report(token, float(chosen), int(rank), tuple(b for b in best if b[1] > -math.inf))
                else:
                    seq.fail("overflow")


def _alternatives(
    scores: Array, best: np.float32, count: int, chosen: tuple[int, ...]
) -> tuple[tuple[tuple[int, float], ...], tuple[int, ...]]:
    """The `count` best, or the chosen ones and their ranks.

    The best logprob is minus the log of the kernel's sum, so these have the bits that the kernel would give.
    """
    logprobs = scores - scores.max() + best
    ids = np.array(chosen) if chosen else np.argsort(-scores, kind="stable")[:count]
    ids = ids[logprobs[ids] > -np.inf]
    ranks = (1 + (scores > scores[each]).sum() + (scores[:each] == scores[each]).sum() for each in ids)
    return tuple(zip(ids.tolist(), logprobs[ids].tolist(), strict=True)), tuple(
        map(int, ranks)
    ) if chosen else ()
