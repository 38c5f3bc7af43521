"""Every kernel in plain torch. Torch's sums move with the batch, so this is an oracle and never serves."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from seriatim.kernels.expert_tree import EXPERT_RANGES, experts_in
from seriatim.kernels.interface import (
    NO_TOKEN,
    AttentionMetadata,
    HeadNorm,
    Kernels,
    KVCache,
    Logprobs,
    Rope,
    Routing,
    SamplingState,
    SwiGLU,
)
from seriatim.kernels.matrices import Linear, Matrix
from seriatim.kernels.reference import sampling
from seriatim.kernels.reference.weights import pack, widen


def _tree_sum(leaves: Tensor) -> Tensor:
    while len(leaves) > 1:
        leaves = leaves[::2] + leaves[1::2]
    return leaves[0]


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _slots(batch: AttentionMetadata, seq_indices: Tensor, positions: Tensor, block_size: int) -> Tensor:
    return (
        batch.block_tables[seq_indices, positions // block_size].long() * block_size + positions % block_size
    )


class ReferenceKernels(Kernels):
    """The back end that tests compare the others with."""

    device = torch.device("cpu")
    activation_dtype = torch.float32

    def identity(self) -> dict[str, str]:
        return {"device": "reference", "torch": torch.__version__}

    def pack_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return pack(weight, bias)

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
        out.copy_(x @ widen(weight).T + (0 if weight.bias is None else weight.bias.float()))

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor, gain: float = 1
    ) -> None:
        if delta is not None:
            residual += delta * gain
        out.copy_(_rms_norm(residual, weight, eps))

    def rope_and_cache(
        self,
        qkv: Tensor,
        norm: HeadNorm | None,
        rope: Rope,
        batch: AttentionMetadata,
        cache: KVCache,
        queries: Tensor,
    ) -> None:
        heads = qkv.unflatten(1, (-1, cache.head_dim))
        q, k, v = heads.tensor_split([-2 * cache.num_kv_heads, -cache.num_kv_heads], dim=1)
        if norm:
            q = _rms_norm(q, norm.query, norm.eps)
            k = _rms_norm(k, norm.key, norm.eps)
        cos = rope.cos[rope.rows_for(batch), None]
        sin = rope.sin[rope.rows_for(batch), None]

        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

        slots = _slots(batch, batch.seq_indices, batch.positions, cache.block_size)
        cache.keys[slots] = rotate(k).to(cache.keys.dtype)
        cache.values[slots] = v.to(cache.values.dtype)
        queries.copy_(rotate(q).flatten(1))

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
        for start, end in pairwise(batch.query_starts.tolist()):
            if start == end:
                continue
            own = batch.positions[start:end, None]
            earliest = (own - window + 1).clamp(min=0) if window else torch.zeros_like(own)
            context = torch.arange(int(earliest[0]), int(own[-1]) + 1)
            slots = _slots(batch, batch.seq_indices[start], context, cache.block_size)
            q = queries[start:end].view(end - start, cache.num_kv_heads, -1, cache.head_dim)
            scores = torch.einsum("thgd,jhd->hgtj", q, cache.keys[slots].float()) * scale
            scores.masked_fill_((context < earliest) | (context > own), -math.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(*q.shape[1:3], 1, 1).expand(-1, -1, len(q), 1)], -1)
            weights = scores.softmax(-1)[..., : len(context)]
            mixed = torch.einsum("hgtj,jhd->thgd", weights, cache.values[slots].float())
            out[start:end] = mixed.flatten(1)

    def silu_and_mul(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=1)
        out.copy_(torch.nn.functional.silu(gate) * up)

    def route(self, logits: Tensor, normalize: bool, out: Routing) -> None:
        ids = logits.argsort(dim=1, descending=True, stable=True)[:, : out.ids.shape[1]].sort().values
        out.ids.copy_(ids)
        out.weights.copy_(logits.gather(1, ids).softmax(1) if normalize else logits.softmax(1).gather(1, ids))
        held = range(out.first_expert, out.first_expert + len(out.starts) - 1)
        groups = [(ids.flatten() == expert).nonzero().flatten() for expert in held]
        out.starts.copy_(torch.tensor([0, *map(len, groups)]).cumsum(0))
        out.pairs[: out.starts[-1]] = torch.cat(groups)

    def expert_linear(
        self, x: Tensor, weight: Linear, routing: Routing, gate: SwiGLU | None, out: Tensor
    ) -> None:
        for expert, (start, end) in enumerate(pairwise(routing.starts.tolist())):
            if start == end:
                continue
            pairs = routing.pairs[start:end]
            own = replace(weight, **{name: each[expert] for name, each in weight.tensors.items()})  # type: ignore[arg-type]
            y = torch.empty(len(pairs), weight.out_features)
            self.linear(x[pairs // (len(routing.pairs) // len(x))], own, y)
            if gate:
                g = y[:, ::2].clamp(max=gate.limit)
                u = y[:, 1::2].clamp(-gate.limit, gate.limit)
                y = g * torch.sigmoid(gate.gain * g) * (u + gate.shift)
            out[pairs] = y

    def mix_experts(self, outputs: Tensor, routing: Routing, ranges: range, out: Tensor) -> None:
        terms = outputs.view(*routing.ids.shape, -1) * routing.weights[..., None]
        leaves = torch.zeros(EXPERT_RANGES, *out.shape)
        for leaf in ranges:
            held = experts_in(range(leaf, leaf + 1), routing.num_experts)
            for ids, term in zip(routing.ids.T, terms.unbind(1), strict=True):
                leaves[leaf] += torch.where(((held.start <= ids) & (ids < held.stop))[:, None], term, 0)
        out.copy_(_tree_sum(leaves))

    def add_subtrees(self, parts: Tensor, first_ranges: Tensor, out: Tensor) -> None:
        leaves = torch.zeros(EXPERT_RANGES, *out.shape)
        leaves[first_ranges[first_ranges >= 0]] = parts[first_ranges >= 0]
        out.copy_(_tree_sum(leaves))

    def adjust_logits(
        self, logits: Tensor, seq_indices: Tensor, positions: Tensor, state: SamplingState, out: Tensor
    ) -> None:
        for row in range(len(logits)):
            out[row] = sampling.adjust(logits[row], int(seq_indices[row]), int(positions[row]), state)

    def apply_mask(self, scores: Tensor, rows: Tensor, masks: Tensor, vocab_size: int) -> None:
        ids = torch.arange(vocab_size)
        allowed = torch.zeros(len(rows), scores.shape[1], dtype=torch.bool)
        allowed[:, ids] = (masks[:, ids // 32] >> (ids % 32) & 1).bool()
        scores[rows] = torch.where(allowed, scores[rows], -math.inf)

    def sample(
        self,
        scores: Tensor,
        seq_indices: Tensor,
        positions: Tensor,
        state: SamplingState,
        out: Tensor,
        rewrite: bool = False,
    ) -> None:
        for row in range(len(scores)):
            out[row] = sampling.pick(scores[row], int(seq_indices[row]), int(positions[row]), state)
            if rewrite and out[row] != NO_TOKEN:
                scores[row] = sampling.drawn_from(scores[row], int(seq_indices[row]), state)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: Tensor, out: Logprobs) -> None:
        for row, (token, count) in enumerate(zip(tokens.tolist(), num_top.tolist(), strict=True)):
            if token < 0 or count < 0:
                continue
            values = logits[row].log_softmax(0)
            order = logits[row].argsort(descending=True, stable=True)
            out.chosen[row] = values[token]
            out.rank[row] = order.tolist().index(token) + 1
            out.top_ids[row, :count] = order[:count]
            out.top_values[row, :count] = values[order[:count]]
