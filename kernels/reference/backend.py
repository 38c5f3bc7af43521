"""Every kernel in plain torch. Torch's sums move with the batch, so this is an oracle and never serves."""

import math
from itertools import pairwise

import torch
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
)
from seriatim.kernels.reference import sampling


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _slots(batch: Batch, seats: Tensor, positions: Tensor, block_size: int) -> Tensor:
    return batch.block_tables[seats, positions // block_size].long() * block_size + positions % block_size


class ReferenceKernels(Kernels):
    device = torch.device("cpu")
    activation_dtype = torch.float32

    def identity(self) -> dict[str, str]:
        return {"device": "reference", "torch": torch.__version__}

    def pack_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear(weight, bias, weight.shape[0], weight.shape[1])

    def new_cache(
        self, num_blocks: int, block_size: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> KVCache:
        keys, values = torch.empty(2, num_blocks * block_size, num_kv_heads, head_dim, dtype=dtype)
        return KVCache(keys, values, num_kv_heads, head_dim, block_size)

    def embed(self, tokens: Tensor, table: Linear, first_id: int, out: Tensor) -> None:
        held = (tokens >= first_id) & (tokens < first_id + table.out_features)
        out.zero_()
        out[held] = table.packed[tokens[held] - first_id].float()

    def linear(self, x: Tensor, weight: Linear, out: Tensor) -> None:
        out.copy_(x @ weight.packed.float().T + (0 if weight.bias is None else weight.bias.float()))

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        if delta is not None:
            residual += delta
        out.copy_(_rms_norm(residual, weight, eps))

    def rope_and_cache(
        self, qkv: Tensor, norm: HeadNorm | None, rope: Rope, batch: Batch, cache: KVCache, queries: Tensor
    ) -> None:
        heads = qkv.unflatten(1, (-1, cache.head_dim))
        q, k, v = heads.tensor_split([-2 * cache.num_kv_heads, -cache.num_kv_heads], dim=1)
        if norm:
            q, k = _rms_norm(q, norm.query, norm.eps), _rms_norm(k, norm.key, norm.eps)
        cos, sin = rope.cos[batch.positions, None], rope.sin[batch.positions, None]

        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

        slots = _slots(batch, batch.seats, batch.positions, cache.block_size)
        cache.keys[slots], cache.values[slots] = rotate(k).to(cache.keys.dtype), v.to(cache.values.dtype)
        queries.copy_(rotate(q).flatten(1))

    def attention(self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, out: Tensor) -> None:
        for start, end in pairwise(batch.query_starts.tolist()):
            if start == end:
                continue
            context = torch.arange(int(batch.positions[end - 1]) + 1)
            slots = _slots(batch, batch.seats[start], context, cache.block_size)
            q = queries[start:end].view(end - start, cache.num_kv_heads, -1, cache.head_dim)
            scores = torch.einsum("thgd,jhd->hgtj", q, cache.keys[slots].float()) * scale
            scores.masked_fill_(context > batch.positions[start:end, None], -math.inf)
            mixed = torch.einsum("hgtj,jhd->thgd", scores.softmax(-1), cache.values[slots].float())
            out[start:end] = mixed.flatten(1)

    def silu_and_mul(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=1)
        out.copy_(torch.nn.functional.silu(gate) * up)

    def adjust_logits(
        self, logits: Tensor, seats: Tensor, positions: Tensor, state: SamplingState, out: Tensor
    ) -> None:
        for row in range(len(logits)):
            out[row] = sampling.adjust(logits[row], int(seats[row]), int(positions[row]), state)

    def apply_mask(self, scores: Tensor, rows: Tensor, masks: Tensor, vocab_size: int) -> None:
        ids, allowed = torch.arange(vocab_size), torch.zeros(len(rows), scores.shape[1], dtype=torch.bool)
        allowed[:, ids] = (masks[:, ids // 32] >> (ids % 32) & 1).bool()
        scores[rows] = torch.where(allowed, scores[rows], -math.inf)

    def sample(
        self, scores: Tensor, seats: Tensor, positions: Tensor, state: SamplingState, out: Tensor
    ) -> None:
        for row in range(len(scores)):
            out[row] = sampling.pick(scores[row], int(seats[row]), int(positions[row]), state)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: Tensor, out: Logprobs) -> None:
        for row, (token, count) in enumerate(zip(tokens.tolist(), num_top.tolist(), strict=True)):
            if token < 0 or count < 0:
                continue
            values = logits[row].log_softmax(0)
            order = logits[row].argsort(descending=True, stable=True)
            out.chosen[row], out.rank[row] = values[token], order.tolist().index(token) + 1
            out.top_ids[row, :count], out.top_values[row, :count] = order[:count], values[order[:count]]
