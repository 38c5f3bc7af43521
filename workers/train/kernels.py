"""The forward kernels of a back end, with gradients.

Every value comes from the server's own kernel. Torch computes only in the backward pass, from those values.
"""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seriatim.kernels.elementwise import Elementwise, Kind
from seriatim.kernels.interface import (
    AttentionMetadata,
    HeadNorm,
    Kernels,
    KVCache,
    Rope,
    Routing,
    Scoring,
    SwiGLU,
)
from seriatim.kernels.lora import Groups, Lora
from seriatim.kernels.matrices import Linear, Matrix, Quantized
from seriatim.kernels.recurrent import DeltaWeights, RecurrentState
from seriatim.kernels.reference import formulas, weights
from seriatim.workers.layers.adapters import Units
from seriatim.workers.loader.projections import StoredRows
from seriatim.workers.train.autograd import fill, of_experts, of_linear, rounded, through


class _Source(NamedTuple):
    """What a packed weight was made from: its rows' parts, or each expert's matrix, and any biases."""

    matrices: list[Any]
    biases: list[Tensor]
    weight: Linear  # So that its id stays its own.


def _parts_of(matrix: Matrix) -> list[Any]:
    if isinstance(matrix, StoredRows):
        return [stored[rows.start : rows.stop] for stored, rows in matrix.parts]
    return [matrix if isinstance(matrix, Quantized) else matrix[:]]


def _widened(matrix: Any) -> Tensor:
    return weights.widen(weights.pack(matrix)) if isinstance(matrix, Quantized) else matrix


class TrainingKernels:
    """Stands in for `Kernels` in one forward pass.

    `packed` has the weights of an earlier pass, in the order of their packing, if none has changed since.
    """

    def __init__(self, kernels: Kernels, dtype: torch.dtype, packed: list[Linear]) -> None:
        self.device = kernels.device
        self.activation_dtype = kernels.activation_dtype
        self.adapters: dict[int, Units] = {}  # By the id of a `Lora`.
        self._kernels = kernels
        self._dtype = dtype
        self._packed = packed
        self._sources: dict[int, _Source] = {}
        # Keys and values, by cache and table.
        self._cached: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def _as_served(self, parts: Sequence[Any], biases: Sequence[Tensor]) -> tuple[Matrix, Tensor | None]:
        bias = biases[0].detach().to(self._dtype) if biases else None
        if isinstance(parts[0], Quantized):
            return parts[0], bias
        served = [part.detach().to(self._dtype) for part in parts]
        return torch.cat(served) if served[1:] else served[0], bias

    def _noted(self, matrices: list[Any], biases: list[Tensor]) -> Linear:
        weight = self._packed[len(self._sources)]
        self._sources[id(weight)] = _Source(matrices, biases, weight)
        return weight

    def pack_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        parts, biases = _parts_of(weight), [] if bias is None else [bias]
        if len(self._packed) == len(self._sources):
            self._packed.append(self._kernels.pack_linear(*self._as_served(parts, biases)))
        return self._noted(parts, biases)

    pack_gate_up = pack_linear

    def pack_experts(self, experts: Iterable[tuple[Matrix, Tensor | None]], count: int) -> Linear:
        read = [(_parts_of(matrix), [] if bias is None else [bias]) for matrix, bias in experts]
        if len(self._packed) == len(self._sources):
            self._packed.append(self._kernels.pack_experts((self._as_served(*each) for each in read), count))
        return self._noted([matrix for (matrix,), _ in read], [bias for _, own in read for bias in own])

    def _operands(self, weight: Linear) -> tuple[list[Tensor], list[Tensor]]:
        matrices, biases, _ = self._sources[id(weight)]
        return [
            _widened(each).to(self.device) if torch.is_grad_enabled() else each for each in matrices
        ], biases

    def embed(self, tokens: Tensor, table: Linear, first_id: int, out: Tensor) -> None:
        def backward(gradient: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
            return [
                torch.ops.aten.embedding_dense_backward(gradient, tokens.long(), len(inputs[0]), -1, False)
            ]

        fill(
            out,
            lambda target: self._kernels.embed(tokens, table, first_id, target),
            backward,
            *self._operands(table)[0],
        )

    def linear(self, x: Tensor, weight: Linear, out: Tensor) -> None:
        matrices, biases = self._operands(weight)
        fill(
            out,
            lambda target: self._kernels.linear(x, weight, target),
            of_linear(len(matrices)),
            x,
            *matrices,
            *biases,
        )

    def gated_linear(self, x: Tensor, weight: Linear, out: Tensor) -> None:
        """A fused kernel has the bits of its parts."""
        self.linear(x, weight, gate_up := x.new_empty(len(x), weight.out_features))
        self.silu_and_mul(gate_up, out)

    def silu_and_mul(self, gate_up: Tensor, out: Tensor) -> None:
        def backward(gradient: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
            gate, up = inputs[0].chunk(2, 1)
            return [
                torch.cat(
                    [torch.ops.aten.silu_backward(gradient * up, gate), gradient * functional.silu(gate)], 1
                )
            ]

        fill(out, lambda target: self._kernels.silu_and_mul(gate_up, target), backward, gate_up)

    def elementwise(self, operation: Elementwise, a: Tensor, b: Tensor | None, out: Tensor) -> None:
        backward = through(lambda *operands: formulas.elementwise(operation, *operands))
        operands = [a] if b is None else [a, b]
        fill(out, lambda target: self._kernels.elementwise(operation, a, b, target), backward, *operands)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        backward = through(lambda x, weight: formulas.rms_norm(x, weight, eps))
        fill(out, lambda target: self._kernels.rms_norm(x, weight, eps, target), backward, x, weight)

    def norm_residual(self, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        """`add_rms_norm` with nothing to add."""
        backward = through(lambda x, weight: formulas.rms_norm(x, weight, eps))
        fill(
            out,
            lambda target: self._kernels.add_rms_norm(residual, None, weight, eps, target),
            backward,
            residual,
            weight,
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
        cos, sin = rope.cos[batch.positions], rope.sin[batch.positions]
        width = queries.shape[1]

        def formula(q: Tensor, *gains: Tensor) -> Tensor:
            q = q.unflatten(1, (-1, cache.head_dim))
            return formulas.rotated(
                formulas.rms_norm(q, gains[0], norm.eps) if norm else q, cos, sin
            ).flatten(1)

        def run(target: Tensor) -> None:
            self._kernels.rope_and_cache(qkv, norm, rope, batch, cache, target)

        fill(queries, run, through(formula), qkv[:, :width], *([norm.query] if norm else []))
        if qkv.shape[1] > width and torch.is_grad_enabled():
            k, v = formulas.keys_and_values(qkv[:, width:].float(), norm, cos, sin, cache)
            k, v = (rounded(each, lambda x: formulas.stored_in(cache.keys.dtype, x)) for each in (k, v))
            self._cached[id(cache), id(batch)] = k, v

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
        def of_one(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            if sinks is None and len(q) <= (window or len(q)):
                q, k, v = (each.transpose(0, 1)[None] for each in (q.unflatten(1, (-1, k.shape[2])), k, v))
                mixed = functional.scaled_dot_product_attention(
                    q, k, v, is_causal=True, scale=scale, enable_gqa=True
                )
                return mixed[0].transpose(0, 1).flatten(1)
            lag = torch.arange(len(q), device=q.device)[:, None] - torch.arange(len(q), device=q.device)
            return formulas.attended(q, k, v, (lag < 0) | (lag >= (window or len(q))), scale, sinks)

        def formula(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
            sequences = zip(*(each.split(_lengths(batch)) for each in (q, k, v)), strict=True)
            return torch.cat([of_one(q, k, v, sinks) for q, k, v in sequences])

        def run(target: Tensor) -> None:
            self._kernels.attention(queries, cache, batch, scale, target, window, sinks)

        stored = self._cached.get((id(cache), id(batch)), ())
        fill(out, run, through(formula), queries, *stored, *([] if sinks is None else [sinks]))

    def gated_delta(
        self,
        x: Tensor,
        gates: Tensor,
        own: DeltaWeights,
        batch: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        def formula(x: Tensor, gates: Tensor, conv: Tensor, *rates: Tensor) -> Tensor:
            outputs = []
            for inputs, own_gates in zip(x.split(_lengths(batch)), gates.split(_lengths(batch)), strict=True):
                mixed = formulas.convolved(functional.pad(inputs, (0, 0, len(conv) - 1, 0)), conv)
                outputs.append(
                    formulas.delta_rule(
                        mixed, own_gates, rates[0], rates[1], x.new_zeros(state.matrices.shape[1:])
                    )[0]
                )
            return torch.cat(outputs)

        def run(target: Tensor) -> None:
            self._kernels.gated_delta(x, gates, own, batch, state, target)

        fill(out, run, through(formula), x, gates, own.conv, own.log_rates, own.step_bias)

    def route(self, logits: Tensor, normalize: bool, out: Routing, scoring: Scoring | None = None) -> None:
        ids = out.ids

        def formula(logits: Tensor, *gains: Tensor) -> Tensor:
            return formulas.expert_weights(
                logits, ids.long(), normalize, scoring and replace(scoring, gains=gains[0])
            )

        def run(target: Tensor) -> None:
            self._kernels.route(logits, normalize, replace(out, weights=target), scoring)

        fill(out.weights, run, through(formula), logits, *([scoring.gains] if scoring else []))

    def expert_linear(
        self, x: Tensor, weight: Linear, routing: Routing, gate: SwiGLU | None, out: Tensor
    ) -> None:
        if gate:
            gate_up = out.new_empty(len(out), weight.out_features, dtype=torch.float32)
            self.expert_linear(x, weight, routing, None, gate_up)
            self.elementwise(Elementwise(Kind.GLU, *astuple(gate)), gate_up[:, ::2], gate_up[:, 1::2], out)
            return
        matrices, biases = self._operands(weight)
        backward = of_experts(routing.starts.tolist(), routing.pairs, bool(biases))
        fill(
            out,
            lambda target: self._kernels.expert_linear(x, weight, routing, None, target),
            backward,
            x,
            *matrices,
            *biases,
        )

    def mix_experts(self, outputs: Tensor, routing: Routing, ranges: range, out: Tensor) -> None:
        backward = through(
            lambda outputs, shares: (outputs.view(*shares.shape, -1) * shares[..., None]).sum(1)
        )
        fill(
            out,
            lambda target: self._kernels.mix_experts(outputs, routing, ranges, target),
            backward,
            outputs,
            routing.weights,
        )

    def group_by_adapter(self, slots: Tensor, routing: Routing, out: Groups) -> None:
        self._kernels.group_by_adapter(slots, routing, out)

    def add_lora(self, x: Tensor, lora: Lora, groups: Groups, out: Tensor) -> None:
        if not (units := self.adapters[id(lora)]):
            return
        starts, pairs = groups.starts.tolist(), groups.pairs
        num_rows = len(out)

        def formula(x: Tensor, *matrices: Tensor) -> Tensor:
            given = iter(matrices)
            deltas = []
            for parts, (start, end) in zip(units, pairwise(starts), strict=True):
                rows = x[pairs[start:end].long() // (num_rows // len(x))]
                columns = [
                    (rows @ next(given).T * part.scales.to(x.device)) @ next(given).T
                    if part
                    else x.new_zeros(len(rows), width)
                    for part, width in zip(parts, lora.widths, strict=True)
                ]
                deltas.append(torch.cat(columns, 1))
            return torch.cat(deltas)[pairs.argsort()]

        def backward(
            gradient: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]
        ) -> list[Tensor | None]:
            return [gradient, *through(formula)(gradient, inputs[1:], wanted[1:])]

        def run(target: Tensor) -> None:
            self._kernels.add_lora(x, lora, groups, target.copy_(before))

        before = out.clone()
        matrices = [matrix for parts in units for part in parts if part for matrix in (part.a, part.b)]
        fill(out, run, backward, before, x, *matrices)


def _lengths(batch: AttentionMetadata) -> list[int]:
    return batch.query_starts.diff().tolist()
