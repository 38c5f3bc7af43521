"""The kernel interface in Triton. Activations have the model's dtype, and every sum is in float32.

Rows may be strided. Scratch comes from torch's allocator, which is safe inside a captured graph.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata, HeadNorm, KVCache, Rope, row_stride
from seriatim.kernels.matrices import Linear
from seriatim.kernels.triton import attention, rowwise, tiles, toolchain
from seriatim.kernels.triton.expert_calls import ExpertCalls
from seriatim.kernels.triton.launcher import ROW_TILE_ELEMENTS, cdiv
from seriatim.kernels.triton.layer_calls import LayerCalls
from seriatim.kernels.triton.matmul_calls import MatmulCalls
from seriatim.kernels.triton.sampler_calls import SamplerCalls
from seriatim.kernels.triton.tiles import power_of_two

_ROPE_TOKENS = 8
_ROPE_ELEMENTS = 1 << 13
_LATENT_GROUP = 16  # The most query heads that share one load of a latent cache.
# Decode takes a batch in several rounds if the states of its splits would need more than this.
SPLIT_SCRATCH_BYTES = 256 << 20


def _stored(cache: KVCache) -> tuple[Tensor, Tensor | None]:
    """Its keys and values as the kernels take them: FP8 as bytes, and no values if it is latent."""
    keys, values = (
        each.view(torch.int8) if each.element_size() == 1 else each for each in (cache.keys, cache.values)
    )
    return keys, None if cache.latent_dim else values


def _for_wide_heads(tile: tiles.AttentionTile, dims: int, least_rows: int = 16) -> tiles.AttentionTile:
    """Their sums fit the registers only in a short tile of many warps."""
    return replace(tile, rows=max(16, power_of_two(least_rows)), warps=8) if dims > 256 else tile


class TritonKernels(MatmulCalls, ExpertCalls, LayerCalls, SamplerCalls):
    """The back end for NVIDIA GPUs."""

    def identity(self) -> dict[str, str]:
        identity = {"device": f"cuda-sm_{self.chip.capability}", **toolchain.identity(self.chip.capability)}
        return identity | self.tiles.identity()

    def forget_weights(self) -> None:
        self.matmuls.clear()

    def new_cache(
        self,
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        latent_dim: int = 0,
    ) -> KVCache:
        keys, values = (
            self._scratch(dtype, count, num_kv_heads, block_size, head_dim)
            for count in (num_blocks, 0 if latent_dim else num_blocks)
        )
        return KVCache(keys, values, num_kv_heads, head_dim, block_size, latent_dim)

    def embed(self, tokens: Tensor, table: Linear, first_id: int, out: Tensor) -> None:
        columns = min(ROW_TILE_ELEMENTS, power_of_two(out.shape[1]))
        arguments = (tokens, table.packed, out, *out.shape, first_id, table.out_features)
        self._launch_rowwise(rowwise.embed, out, columns, *arguments)

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor, gain: float = 1
    ) -> None:
        strides = (row_stride(residual), 0 if delta is None else row_stride(delta))
        arguments = (residual, delta, weight, out, eps, float(gain), *out.shape, *strides)
        self._launch_rowwise(rowwise.add_rms_norm, out, power_of_two(out.shape[1]), *arguments)

    def silu_and_mul(self, gate_up: Tensor, out: Tensor) -> None:
        columns = min(ROW_TILE_ELEMENTS, power_of_two(out.shape[1]))
        self._launch_rowwise(
            rowwise.silu_and_mul, out, columns, gate_up, out, *out.shape, row_stride(gate_up)
        )

    def rope_and_cache(
        self,
        qkv: Tensor,
        norm: HeadNorm | None,
        rope: Rope,
        batch: AttentionMetadata,
        cache: KVCache,
        queries: Tensor,
    ) -> None:
        group = queries.shape[1] // cache.head_dim // cache.num_kv_heads
        query_gains, key_gains, eps = (norm.query, norm.key, norm.eps) if norm else (None, None, 0.0)
        stored = _stored(cache) if qkv.shape[1] > queries.shape[1] else (None, None)
        half_tile = power_of_two(cache.head_dim // 2)
        group_tile = min(power_of_two(group), max(1, _ROPE_ELEMENTS // half_tile))
        tokens = max(1, min(_ROPE_TOKENS, _ROPE_ELEMENTS // (group_tile * half_tile)))
        self.launch(
            rowwise.rope_and_cache,
            (cdiv(len(qkv), tokens), cache.num_kv_heads, cdiv(group, group_tile)),
            *(qkv, query_gains, key_gains, rope.cos, rope.sin, rope.rows_for(batch)),
            *(batch.seq_indices, batch.positions, batch.block_tables, *stored, queries),
            *(eps, len(qkv), row_stride(qkv), row_stride(queries), row_stride(batch.block_tables)),
            KV_HEADS=cache.num_kv_heads,
            GROUP=group,
            HALF=cache.head_dim // 2,
            TURNED=rope.cos.shape[1],
            BLOCK_SIZE=cache.block_size,
            TOKENS=tokens,
            GROUP_TILE=group_tile,
            HALF_TILE=half_tile,
            num_warps=8,
        )

    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: AttentionMetadata,
        scale: float,
        out: Tensor,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        heads = queries.shape[1] // cache.head_dim
        group = heads // cache.num_kv_heads
        if cache.latent_dim:
            group = max(size for size in range(1, _LATENT_GROUP + 1) if heads % size == 0)
        shape = {
            "KV_HEADS": heads // group,
            "GROUP": group,
            "HEAD_DIM": cache.value_dim,
            "LEAD": cache.head_dim - cache.value_dim,
            "BLOCK_SIZE": cache.block_size,
            "WINDOW": window or 0,
            "DIMS": max(16, power_of_two(cache.value_dim)),
        }
        scale *= math.log2(math.e)  # The kernels raise 2, not e.
        if batch.max_decodes:
            self._decode(queries, cache, batch, scale, sinks, out, shape)
        if batch.max_prompts:
            self._prefill(queries, cache, batch, scale, sinks, out, shape)

    def _prefill(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: AttentionMetadata,
        scale: float,
        sinks: Tensor | None,
        out: Tensor,
        shape: dict[str, int],
    ) -> None:
        tile = _for_wide_heads(self.tiles.for_prefill(shape["GROUP"], shape["DIMS"]), shape["DIMS"])
        num_tiles = len(queries) * shape["GROUP"] // tile.rows + batch.max_prompts
        self.launch(
            attention.prefill,
            (num_tiles * shape["KV_HEADS"],),
            *(queries, *_stored(cache), batch.seq_indices, batch.positions, batch.block_tables),
            *(batch.query_starts, batch.counts, sinks, out, scale),
            *(row_stride(queries), row_stride(batch.block_tables), row_stride(out)),
            **shape,
            ROWS=tile.rows,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _decode(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: AttentionMetadata,
        scale: float,
        sinks: Tensor | None,
        out: Tensor,
        shape: dict[str, int],
    ) -> None:
        heads = shape["KV_HEADS"] * shape["GROUP"]
        dims = shape["DIMS"]
        tile = tiles.decode_tile(self.chip, shape["GROUP"], dims, queries.element_size())
        tile = _for_wide_heads(tile, dims, shape["GROUP"])
        longest = batch.max_length or batch.block_tables.shape[1] * cache.block_size
        splits = cdiv(longest, attention.SPLIT.value)
        if shape["WINDOW"]:
            splits = min(splits, cdiv(shape["WINDOW"], attention.SPLIT.value) + 1)
        at_once = min(batch.max_decodes, max(1, SPLIT_SCRATCH_BYTES // (heads * splits * dims * 4)))
        sums, mixes = (self._scratch(torch.float32, at_once, heads, splits, width) for width in (2, dims))
        for first in range(0, batch.max_decodes, at_once):
            count = min(at_once, batch.max_decodes - first)
            lanes = tiles.decode_lanes(self.chip, count * shape["KV_HEADS"], splits)
            self.launch(
                attention.decode_splits,
                (shape["KV_HEADS"], count * lanes),
                *(queries, *_stored(cache), batch.seq_indices, batch.positions, batch.block_tables),
                *(batch.counts, sums, mixes, scale, first, count, splits),
                *(row_stride(queries), row_stride(batch.block_tables)),
                **shape,
                ROWS=tile.rows,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            self.launch(
                attention.decode_merge,
                (heads, count),
                *(sums, mixes, batch.positions, batch.counts, sinks, out),
                *(scale, first, splits, row_stride(out)),
                HEAD_DIM=cache.value_dim,
                WINDOW=shape["WINDOW"],
                DIMS=dims,
                num_warps=1,
            )
