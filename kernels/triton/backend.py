"""The kernel interface in Triton. Activations have the model's dtype, and every sum is in float32.

Rows may be strided. Scratch comes from torch's allocator, which is safe inside a captured graph.
"""

import math
import os
from typing import Any

import torch
import triton
from torch import Tensor

from seriatim.kernels.interface import (
    Batch,
    HeadNorm,
    Kernels,
    KVCache,
    Linear,
    Logprobs,
    Rope,
    SamplingState,
    check_linear,
    check_masks,
    row_stride,
)
from seriatim.kernels.triton import attention, linear, logprobs, penalties, rowwise, sampling, tiles
from seriatim.kernels.triton.tiles import Chip, LinearTile, power_of_two

_ROW_TILE_ELEMENTS = 2048
_ROPE_TOKENS = 8
# It sets the order of log-sum-exp, so a change raises the numerics version.
VOCAB_TILE = 4096
# Decode takes a batch in several rounds if the states of its splits would need more than this.
SPLIT_SCRATCH_BYTES = 256 << 20
# Triton's own switches, which hold Hopper and Blackwell to the matrix instruction that short tiles use.
ONE_INSTRUCTION = ("DISABLE_MMA_V3", "DISABLE_MMA_V5")


def _cdiv(total: int, part: int) -> int:
    return -(-total // part)


def _vocab_tiles(vocab_size: int) -> tuple[int, int]:
    tile = min(VOCAB_TILE, power_of_two(max(vocab_size, 32)))
    return tile, _cdiv(vocab_size, tile)


class TritonKernels(Kernels):
    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        self.device, self.activation_dtype, self.chip = device, dtype, chip

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # Left to fuse a multiply and an add, the compiler could do so in one kernel and not in its twin.
        self.run(kernel, *arguments, grid=grid, enable_fp_fusion=False, **options)

    def run(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        """The one call into Triton, which the build with no GPU overrides."""
        kernel.run(*arguments, **options, warmup=False)

    def _launch_rowwise(self, kernel: Any, out: Tensor, columns: int, *arguments: Any) -> None:
        rows = max(1, _ROW_TILE_ELEMENTS // columns)
        grid = (_cdiv(len(out), rows), _cdiv(out.shape[1], columns))
        warps = min(16, rows * columns // 512)
        self.launch(kernel, grid, *arguments, row_stride(out), ROWS=rows, COLUMNS=columns, num_warps=warps)

    def _scratch(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def identity(self) -> dict[str, str]:
        switches = {name: os.environ[name] for name in ONE_INSTRUCTION if name in os.environ}
        return {"device": f"cuda-sm_{self.chip.capability}", "triton": triton.__version__, **switches}

    def pack_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        packed = weight.to(self.device, memory_format=torch.contiguous_format, copy=True)
        return Linear(packed, None if bias is None else bias.to(self.device, torch.float32), *weight.shape)

    def new_cache(
        self, num_blocks: int, block_size: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> KVCache:
        keys, values = (self._scratch(dtype, num_blocks, num_kv_heads, block_size, head_dim) for _ in "kv")
        return KVCache(keys, values, num_kv_heads, head_dim, block_size)

    def embed(self, tokens: Tensor, table: Linear, first_id: int, out: Tensor) -> None:
        columns = min(_ROW_TILE_ELEMENTS, power_of_two(out.shape[1]))
        arguments = (tokens, table.packed, out, *out.shape, first_id, table.out_features)
        self._launch_rowwise(rowwise.embed, out, columns, *arguments)

    def linear(self, x: Tensor, weight: Linear, out: Tensor, tile: LinearTile | None = None) -> None:
        """`tile` overrides the choice for this batch, which is how tiles are tested and timed."""
        rows, columns, depth = len(x), weight.out_features, weight.in_features
        check_linear(x, weight, out)
        tile = tile or tiles.linear_tile(self.chip, power_of_two(rows), columns, x.element_size())
        self.launch(
            linear.linear,
            (_cdiv(rows, tile.rows) * _cdiv(columns, tile.columns),),
            *(x, weight.packed, weight.bias, out, rows, columns, depth, row_stride(x), row_stride(out)),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            UNROLL=tile.unroll,
            RAGGED=depth % (tile.unroll * linear.K_TILE.value) != 0,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        strides = (row_stride(residual), 0 if delta is None else row_stride(delta))
        arguments = (residual, delta, weight, out, eps, *out.shape, *strides)
        self._launch_rowwise(rowwise.add_rms_norm, out, power_of_two(out.shape[1]), *arguments)

    def silu_and_mul(self, gate_up: Tensor, out: Tensor) -> None:
        columns = min(_ROW_TILE_ELEMENTS, power_of_two(out.shape[1]))
        self._launch_rowwise(
            rowwise.silu_and_mul, out, columns, gate_up, out, *out.shape, row_stride(gate_up)
        )

    def rope_and_cache(
        self, qkv: Tensor, norm: HeadNorm | None, rope: Rope, batch: Batch, cache: KVCache, queries: Tensor
    ) -> None:
        group = queries.shape[1] // cache.head_dim // cache.num_kv_heads
        query_gains, key_gains, eps = (norm.query, norm.key, norm.eps) if norm else (None, None, 0.0)
        self.launch(
            rowwise.rope_and_cache,
            (_cdiv(len(qkv), _ROPE_TOKENS), cache.num_kv_heads),
            *(qkv, query_gains, key_gains, rope.cos, rope.sin),
            *(batch.seats, batch.positions, batch.block_tables, cache.keys, cache.values, queries),
            *(eps, len(qkv), row_stride(qkv), row_stride(queries), row_stride(batch.block_tables)),
            KV_HEADS=cache.num_kv_heads,
            GROUP=group,
            HALF=cache.head_dim // 2,
            BLOCK_SIZE=cache.block_size,
            TOKENS=_ROPE_TOKENS,
            GROUP_TILE=power_of_two(group),
            HALF_TILE=power_of_two(cache.head_dim // 2),
            num_warps=8,
        )

    def attention(self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, out: Tensor) -> None:
        shape = {
            "KV_HEADS": cache.num_kv_heads,
            "GROUP": queries.shape[1] // cache.head_dim // cache.num_kv_heads,
            "HEAD_DIM": cache.head_dim,
            "BLOCK_SIZE": cache.block_size,
            "DIMS": max(16, power_of_two(cache.head_dim)),
        }
        scale *= math.log2(math.e)  # The kernels raise 2, not e.
        if batch.num_decodes:
            self._decode(queries, cache, batch, scale, out, shape)
        if batch.num_decodes < len(queries):
            self._prefill(queries, cache, batch, scale, out, shape)

    def _prefill(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, out: Tensor, shape: dict[str, int]
    ) -> None:
        tile = tiles.prefill_tile(self.chip, shape["DIMS"], queries.element_size())
        sequences, skipped = len(batch.query_starts) - 1, batch.num_decodes
        num_tiles = (len(queries) - skipped) * shape["GROUP"] // tile.rows + sequences - skipped
        self.launch(
            attention.prefill,
            (num_tiles * cache.num_kv_heads,),
            *(queries, cache.keys, cache.values, batch.seats, batch.positions, batch.block_tables),
            *(batch.query_starts, out, scale, skipped, sequences),
            *(row_stride(queries), row_stride(batch.block_tables), row_stride(out)),
            **shape,
            ROWS=tile.rows,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _decode(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, out: Tensor, shape: dict[str, int]
    ) -> None:
        heads, dims = cache.num_kv_heads * shape["GROUP"], shape["DIMS"]
        tile = tiles.decode_tile(self.chip, shape["GROUP"], dims, queries.element_size())
        splits = _cdiv(batch.block_tables.shape[1] * cache.block_size, attention.SPLIT.value)
        at_once = min(batch.num_decodes, max(1, SPLIT_SCRATCH_BYTES // (heads * splits * dims * 4)))
        sums, mixes = (self._scratch(torch.float32, at_once, heads, splits, width) for width in (2, dims))
        for first in range(0, batch.num_decodes, at_once):
            count = min(at_once, batch.num_decodes - first)
            self.launch(
                attention.decode_splits,
                (
                    cache.num_kv_heads,
                    count,
                    tiles.decode_lanes(self.chip, count * cache.num_kv_heads, splits),
                ),
                *(queries, cache.keys, cache.values, batch.seats, batch.positions, batch.block_tables),
                *(sums, mixes, scale, first, splits, row_stride(queries), row_stride(batch.block_tables)),
                **shape,
                ROWS=tile.rows,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            self.launch(
                attention.decode_merge,
                (heads, count),
                *(sums, mixes, batch.positions, out, scale, first, splits, row_stride(out)),
                HEAD_DIM=cache.head_dim,
                DIMS=dims,
                num_warps=1,
            )

    def adjust_logits(
        self, logits: Tensor, seats: Tensor, positions: Tensor, state: SamplingState, out: Tensor
    ) -> None:
        rows, vocab_size = logits.shape
        tile, num_tiles = _vocab_tiles(vocab_size)
        self.launch(
            penalties.adjust_logits,
            (rows, num_tiles),
            *(logits, seats, positions, state.history, state.prompt_len),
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
        self, scores: Tensor, seats: Tensor, positions: Tensor, state: SamplingState, out: Tensor
    ) -> None:
        (rows, vocab_size), stride = scores.shape, row_stride(scores)
        tile, num_tiles = _vocab_tiles(vocab_size)
        grid, tiled = (rows, num_tiles), {"TILE": tile, "TILES": power_of_two(num_tiles), "num_warps": 8}
        peaks, best_scores = self._scratch(torch.float32, *grid), self._scratch(torch.float32, *grid)
        best_ids, counts = self._scratch(torch.int32, *grid), self._scratch(torch.int32, rows)
        listed, spare = (self._scratch(torch.float32, rows, vocab_size) for _ in range(2))
        cutoffs = self._scratch(torch.float32, rows)
        limit, limits = state.vocab_limit, (state.min_p, state.top_k, state.top_p)

        arguments: tuple[Any, ...] = (scores, seats, limit, peaks, counts, stride)
        self.launch(sampling.tile_peaks, grid, *arguments, TILE=tile, num_warps=8)
        arguments = (
            scores,
            seats,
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
        arguments = (seats, *limits, counts, listed, spare, cutoffs, vocab_size)
        self.launch(sampling.find_cutoff, (rows,), *arguments, TILE=tile, num_warps=16)
        arguments = (scores, seats, positions, limit, state.temperature, state.seed, state.choice)
        self.launch(
            sampling.tile_winners, grid, *arguments, peaks, cutoffs, best_scores, best_ids, stride, **tiled
        )
        arguments = (best_scores, best_ids, out, num_tiles)
        self.launch(sampling.row_winner, (rows,), *arguments, TILES=tiled["TILES"], num_warps=1)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: Tensor, out: Logprobs) -> None:
        (rows, vocab_size), stride = logits.shape, row_stride(logits)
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
