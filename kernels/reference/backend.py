"""Every kernel in plain torch. Torch's sums move with the batch, so this is an oracle and never serves."""

import math
from dataclasses import astuple, replace
from itertools import pairwise

import torch
from torch import Tensor

from seriatim.kernels.elementwise import Elementwise, Kind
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
    Scoring,
    SwiGLU,
)
from seriatim.kernels.lora import RANK_TILE, Groups, Lora
from seriatim.kernels.matrices import Linear, Matrix
from seriatim.kernels.recurrent import NO_SLOT, DeltaWeights, RecurrentState
from seriatim.kernels.reference import formulas, sampling
from seriatim.kernels.reference.weights import pack, widen


def _tree_sum(leaves: Tensor) -> Tensor:
    while len(leaves) > 1:
        leaves = leaves[::2] + leaves[1::2]
    return leaves[0]


def _group(ids: Tensor, starts: Tensor, pairs: Tensor) -> None:
    groups = [(ids.flatten() == each).nonzero().flatten() for each in range(len(starts) - 1)]
    starts.copy_(torch.tensor([0, *map(len, groups)]).cumsum(0))
    pairs[: starts[-1]] = torch.cat(groups)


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
        self,
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        latent_dim: int = 0,
    ) -> KVCache:
        keys, values = torch.empty(2, num_blocks * block_size, num_kv_heads, head_dim, dtype=dtype)
        return KVCache(keys, values, num_kv_heads, head_dim, block_size, latent_dim)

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
        out.copy_(formulas.rms_norm(residual, weight, eps))

    def rope_and_cache(
        self,
        qkv: Tensor,
        norm: HeadNorm | None,
        rope: Rope,
        batch: AttentionMetadata,
        cache: KVCache,
        queries: Tensor,
    ) -> None:
        cos = rope.cos[rope.rows_for(batch)]
        sin = rope.sin[rope.rows_for(batch)]
        q, kv = qkv.tensor_split([queries.shape[1]], dim=1)
        q = q.unflatten(1, (-1, cache.head_dim))
        q = formulas.rms_norm(q, norm.query, norm.eps) if norm else q
        queries.copy_(formulas.rotated(q, cos, sin).flatten(1))
        if kv.numel():
            k, v = formulas.keys_and_values(kv, norm, cos, sin, cache)
            slots = _slots(batch, batch.seq_indices, batch.positions, cache.block_size)
            cache.keys[slots] = formulas.stored_in(cache.keys.dtype, k)
            cache.values[slots, :, : cache.value_dim] = formulas.stored_in(cache.keys.dtype, v)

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
            k, v = cache.keys[slots].float(), cache.values[slots, :, : cache.value_dim].float()
            hidden = (context < earliest) | (context > own)
            out[start:end] = formulas.attended(queries[start:end], k, v, hidden, scale, sinks)

    def silu_and_mul(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=1)
        out.copy_(torch.nn.functional.silu(gate) * up)

    def elementwise(self, operation: Elementwise, a: Tensor, b: Tensor | None, out: Tensor) -> None:
        out.copy_(formulas.elementwise(operation, a, b))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        out.copy_(formulas.rms_norm(x, weight, eps))

    def gated_delta(
        self,
        x: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        batch: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        slots = [] if batch.state_slots is None else batch.state_slots.tolist()
        for start, end in pairwise(batch.query_starts.tolist()):
            if start == end:
                continue
            first = slots[start][0]
            before, matrix = (
                torch.zeros(each.shape[1:]) if first == NO_SLOT else each[first].clone()
                for each in (state.inputs, state.matrices)
            )
            inputs = torch.cat([before, x[start:end]])
            mixed = formulas.convolved(inputs, weights.conv)
            out[start:end], matrices = formulas.delta_rule(
                mixed, gates[start:end], weights.log_rates, weights.step_bias, matrix
            )
            for index, (_, *targets) in enumerate(slots[start:end]):
                for slot in set(targets) - {NO_SLOT}:
                    state.inputs[slot] = inputs[index + 1 :][: len(before)]
                    state.matrices[slot] = matrices[index]

    def add_lora(self, x: Tensor, lora: Lora, groups: Groups, out: Tensor) -> None:
        for unit, (start, end) in enumerate(pairwise(groups.starts.tolist())):
            rows = groups.pairs[start:end].long()
            for tile, (part, first, beyond) in enumerate(lora.tiles.tolist() if len(rows) else ()):
                rank = int(lora.ranks[unit, part])
                a = lora.a[unit, part * lora.max_rank // RANK_TILE :].transpose(0, 1).flatten(1)[:, :rank]
                low = (
                    x[rows // (len(out) // len(x))]
                    @ a.float()
                    * lora.scales[unit, part * lora.max_rank :][:rank]
                )
                out[rows, first:beyond] += low @ lora.b[unit, tile, :rank, : beyond - first].float()

    def group_by_adapter(self, slots: Tensor, routing: Routing, out: Groups) -> None:
        held = len(routing.starts) - 1
        experts = routing.ids - routing.first_expert
        is_adapted = (slots[:, None] >= 0) & (experts >= 0) & (experts < held)
        _group(torch.where(is_adapted, slots[:, None] * held + experts, -1), out.starts, out.pairs)

    def route(self, logits: Tensor, normalize: bool, out: Routing, scoring: Scoring | None = None) -> None:
        ids = formulas.picked_experts(logits, out.ids.shape[1], scoring)
        out.ids.copy_(ids)
        out.weights.copy_(formulas.expert_weights(logits, ids, normalize, scoring))
        _group(ids - out.first_expert, out.starts, out.pairs)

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
                y = formulas.elementwise(Elementwise(Kind.GLU, *astuple(gate)), y[:, ::2], y[:, 1::2])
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
