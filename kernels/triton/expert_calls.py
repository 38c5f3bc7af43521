"""The interface's calls for a mixture of experts, as launches."""

import math
from dataclasses import astuple

import torch
from torch import Tensor

from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.interface import (
    Gate,
    Linear,
    Routing,
    check_experts,
    row_stride,
)
from seriatim.kernels.triton import (
    grouped,
    linear,
    router,
    tiles,
)
from seriatim.kernels.triton.launcher import Launcher, cdiv
from seriatim.kernels.triton.tiles import LinearTile, power_of_two

_ROUTER_ELEMENTS = 512
PAIR_TILE = 2048


class ExpertCalls(Launcher):
    def _grouped(
        self,
        x: Tensor,
        weight: Linear,
        routing: Routing | None,
        gate: Gate | None,
        out: Tensor,
        tile: LinearTile,
    ) -> None:
        rows, held, depth = len(out), len(weight.packed) if routing else 1, weight.in_features
        blocks = min(
            rows, (rows + held * (tile.rows - 1)) // tile.rows
        )  # Each expert may end on a short one.
        paired = weight.scales is not None and weight.scales.dtype == torch.int16
        self.launch(
            grouped.grouped_linear,
            (blocks * cdiv(weight.out_features, tile.columns),),
            *(x, weight.packed, weight.scales, weight.order, weight.bias),
            *((routing.starts, routing.pairs) if routing else (None, None)),
            *(out, *map(float, astuple(gate or Gate())), rows, held, weight.out_features, depth),
            *(row_stride(x), row_stride(out)),
            REUSE=routing.ids.shape[1] if routing and gate else 1,
            GATED=gate is not None,
            GROUP=weight.group_size * (2 if paired else 1),
            SPAN=math.gcd(weight.group_size, linear.K_TILE.value),
            EXPERTS=power_of_two(held),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            UNROLL=tile.unroll,
            RAGGED=depth % (tile.unroll * linear.K_TILE.value) != 0,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def route(self, logits: Tensor, normalize: bool, out: Routing) -> None:
        (tokens, k), experts = out.ids.shape, power_of_two(out.num_experts)
        rows = max(1, _ROUTER_ELEMENTS // experts)
        self.launch(
            router.pick_experts,
            (cdiv(tokens, rows),),
            *(logits, out.ids, out.weights, tokens, out.num_experts, row_stride(logits)),
            K=k,
            NORMALIZE=normalize,
            ROWS=rows,
            EXPERTS=experts,
            num_warps=4,
        )
        arguments = (out.ids, out.pairs, out.starts, tokens * k, out.first_expert)
        self.launch(router.group_pairs, (len(out.starts) - 1,), *arguments, TILE=PAIR_TILE, num_warps=8)

    def expert_linear(
        self,
        x: Tensor,
        weight: Linear,
        routing: Routing,
        gate: Gate | None,
        out: Tensor,
        tile: LinearTile | None = None,
    ) -> None:
        check_experts(x, weight, routing, gate, out)
        (tokens, k), sizes = routing.ids.shape, (routing.num_experts, weight.out_features, x.element_size())
        tile = tile or tiles.grouped_tile(self.chip, power_of_two(tokens) * k, len(weight.packed), *sizes)
        self._grouped(x, weight, routing, gate, out, tile)

    def mix_experts(self, outputs: Tensor, routing: Routing, ranges: range, out: Tensor) -> None:
        self._mix(outputs, routing.ids, routing.weights, routing.num_experts, ranges, out)

    def add_subtrees(self, parts: Tensor, first_ranges: Tensor, out: Tensor) -> None:
        self._mix(parts.view(-1, out.shape[1]), first_ranges, None, 1, range(EXPERT_RANGES), out)

    def _mix(
        self, terms: Tensor, ids: Tensor, weights: Tensor | None, num_experts: int, ranges: range, out: Tensor
    ) -> None:
        columns = min(_ROUTER_ELEMENTS, power_of_two(out.shape[1]))
        rows = _ROUTER_ELEMENTS // columns
        self.launch(
            router.mix,
            (cdiv(len(out), rows), cdiv(out.shape[1], columns)),
            *(terms, ids, weights, out, *out.shape, num_experts, ranges.start, ranges.stop),
            *(row_stride(terms), row_stride(out)),
            K=ids.shape[-1],
            ROWS=rows,
            COLUMNS=columns,
            num_warps=4,
        )
