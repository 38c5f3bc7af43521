"""The interface's calls that route tokens to experts and mix their outputs, as launches."""

from torch import Tensor

from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.interface import Routing, Scoring, row_stride
from seriatim.kernels.triton import router
from seriatim.kernels.triton.launcher import Launcher, cdiv
from seriatim.kernels.triton.tiles import power_of_two

_ROUTER_ELEMENTS = 512
PAIR_TILE = 2048


class ExpertCalls(Launcher):
    """Routing and the mix."""

    one_program_logits = 4096  # Up to so many, one program both picks and groups.

    def route(self, logits: Tensor, normalize: bool, out: Routing, scoring: Scoring | None = None) -> None:
        tokens, k = out.ids.shape
        experts = power_of_two(out.num_experts)
        held = len(out.starts) - 1
        scored = (scoring.gains, scoring.bias) if scoring else (None, None)
        picking = (logits, *scored, out.ids, out.weights, tokens, out.num_experts, row_stride(logits))
        options = {"K": k, "NORMALIZE": normalize, "EXPERTS": experts}
        options["GROUPS"], options["TOP_GROUPS"] = (
            (scoring.num_groups, scoring.top_groups) if scoring else (1, 1)
        )
        rows = max(1, _ROUTER_ELEMENTS // experts)
        if power_of_two(tokens) * experts <= self.one_program_logits:
            rows = max(rows, power_of_two(tokens))
            grouping = (out.pairs, out.starts, out.first_expert, held)
            warps = min(16, rows * experts // 128)
            self.launch(
                router.pick_and_group, (1,), *picking, *grouping, **options, ROWS=rows, num_warps=warps
            )
            return
        self.launch(router.pick_experts, (cdiv(tokens, rows),), *picking, **options, ROWS=rows, num_warps=4)
        arguments = (out.ids, out.pairs, out.starts, tokens * k, out.first_expert)
        self.launch(router.group_pairs, (held,), *arguments, TILE=PAIR_TILE, num_warps=8)

    def mix_experts(self, outputs: Tensor, routing: Routing, ranges: range, out: Tensor) -> None:
        self._mix(outputs, routing.ids, routing.weights, routing.num_experts, ranges, out)

    def mix_and_norm(
        self,
        outputs: Tensor,
        routing: Routing,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        gain: float = 1,
    ) -> None:
        self._launch_rowwise(
            router.mix_and_norm,
            out,
            power_of_two(out.shape[1]),
            *(outputs, routing.ids, routing.weights, residual, weight, out, eps, float(gain)),
            *(*out.shape, routing.num_experts, row_stride(outputs), row_stride(residual)),
            K=routing.ids.shape[1],
        )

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
