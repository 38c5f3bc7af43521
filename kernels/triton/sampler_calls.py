"""The interface's calls over the vocabulary, as launches."""

from typing import Any

import torch
from torch import Tensor

from seriatim.kernels.interface import (
    Logprobs,
    SamplingState,
    check_masks,
    row_stride,
)
from seriatim.kernels.triton import (
    logprobs,
    penalties,
    sampling,
)
from seriatim.kernels.triton.launcher import Launcher, cdiv
from seriatim.kernels.triton.tiles import power_of_two

# It sets the order of log-sum-exp, so a change raises the numerics version.
VOCAB_TILE = 4096


def _vocab_tiles(vocab_size: int) -> tuple[int, int]:
    tile = min(VOCAB_TILE, power_of_two(max(vocab_size, 32)))
    return tile, cdiv(vocab_size, tile)


class SamplerCalls(Launcher):
    """Penalties, masks, sampling and logprobs."""

    def adjust_logits(
        self, logits: Tensor, seq_indices: Tensor, positions: Tensor, state: SamplingState, out: Tensor
    ) -> None:
        rows, vocab_size = logits.shape
        tile, num_tiles = _vocab_tiles(vocab_size)
        self.launch(
            penalties.adjust_logits,
            (rows, num_tiles),
            *(logits, seq_indices, positions, state.history, state.prompt_len),
            *(state.repetition_penalty, state.frequency_penalty, state.presence_penalty),
            *(state.num_biases, state.bias_ids, state.bias_values),
            *(self._scratch(torch.int32, rows, vocab_size), out, vocab_size),
            *(row_stride(logits), row_stride(state.history), row_stride(state.bias_ids), row_stride(out)),
            TILE=tile,
            num_warps=8,
        )

    def apply_mask(self, scores: Tensor, rows: Tensor, masks: Tensor, vocab_size: int) -> None:
        check_masks(scores, rows, masks, vocab_size)
        tile, num_tiles = _vocab_tiles(scores.shape[1])
        arguments = (scores, rows, masks, vocab_size, scores.shape[1], row_stride(scores), row_stride(masks))
        self.launch(penalties.apply_mask, (len(rows), num_tiles), *arguments, TILE=tile, num_warps=8)

    def sample(
        self,
        scores: Tensor,
        seq_indices: Tensor,
        positions: Tensor,
        state: SamplingState,
        out: Tensor,
        rewrite: bool = False,
    ) -> None:
        rows, vocab_size = scores.shape
        stride = row_stride(scores)
        tile, num_tiles = _vocab_tiles(vocab_size)
        grid = (rows, num_tiles)
        tiled = {"TILE": tile, "TILES": power_of_two(num_tiles), "num_warps": 8}
        peaks = self._scratch(torch.float32, *grid)
        best_scores = self._scratch(torch.float32, *grid)
        best_ids = self._scratch(torch.int32, *grid)
        counts = self._scratch(torch.int32, rows)
        listed, spare = (self._scratch(torch.float32, rows, vocab_size) for _ in range(2))
        cutoffs = self._scratch(torch.float32, rows)
        limit = state.vocab_limit
        limits = (state.min_p, state.top_k, state.top_p)

        arguments: tuple[Any, ...] = (scores, seq_indices, limit, peaks, counts, stride)
        self.launch(sampling.tile_peaks, grid, *arguments, TILE=tile, num_warps=8)
        arguments = (
            scores,
            seq_indices,
            limit,
            state.temperature,
            *limits,
            peaks,
            counts,
            listed,
            vocab_size,
            stride,
        )
        self.launch(sampling.list_gaps, grid, *arguments, **tiled)
        arguments = (seq_indices, *limits, counts, listed, spare, cutoffs, vocab_size)
        self.launch(sampling.find_cutoff, (rows,), *arguments, TILE=tile, num_warps=16)
        arguments = (scores, seq_indices, positions, limit, state.temperature, state.seed, state.choice)
        self.launch(
            sampling.tile_winners, grid, *arguments, peaks, cutoffs, best_scores, best_ids, stride, **tiled
        )
        arguments = (best_scores, best_ids, out, num_tiles)
        self.launch(sampling.row_winner, (rows,), *arguments, TILES=tiled["TILES"], num_warps=1)
        if rewrite:
            arguments = (
                scores,
                seq_indices,
                limit,
                state.temperature,
                *limits,
                peaks,
                cutoffs,
                vocab_size,
                stride,
            )
            self.launch(sampling.rewrite_scores, grid, *arguments, **tiled)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: Tensor, out: Logprobs) -> None:
        rows, vocab_size = logits.shape
        stride = row_stride(logits)
        tile, num_tiles = _vocab_tiles(vocab_size)
        kinds = (torch.float32, torch.float32, torch.int32, torch.int64)
        shared = (logits, tokens, num_top, *(self._scratch(kind, rows, num_tiles) for kind in kinds))
        self.launch(
            logprobs.tile_sums, (rows, num_tiles), *shared, vocab_size, stride, TILE=tile, num_warps=8
        )
        self.launch(
            logprobs.row_logprobs,
            (rows,),
            *(*shared, out.chosen, out.rank, out.top_ids, out.top_values),
            *(vocab_size, num_tiles, stride, row_stride(out.top_ids)),
            TILE=tile,
            TILES=power_of_two(num_tiles),
            num_warps=8,
        )
