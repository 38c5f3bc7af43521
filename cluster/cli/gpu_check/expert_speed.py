"""Quantised linear layers and whole layers of experts, beside cuBLAS on the same shapes in bfloat16."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from seriatim.cluster.cli.gpu_check import inputs
from seriatim.cluster.cli.gpu_check.comparison import Comparison, compare
from seriatim.cluster.cli.gpu_check.models import all_scaled, expert_model, experts_of, linear_shapes, scaled
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.interface import SwiGLU
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.timing import copies_past_l2
from seriatim.workers.startup.tuning.trial import noise

_ROWS = (1, 4, 32, 256, 2048, 8192)


def _quantized(gpu: Gpu, spec: ModelSpec, name: str, kind: str) -> Iterator[Comparison]:
    kernels = gpu.kernels
    columns, depth = linear_shapes(spec)[name]
    first = kernels.pack_linear(inputs.matrix(kind, columns, depth))
    weights = [
        replace(first, packed=first.packed.clone()) for _ in range(copies_past_l2(first.packed.nbytes))
    ]
    wide = noise(kernels, copies_past_l2(2 * columns * depth), columns, depth)
    for rows in all_scaled(spec, *_ROWS):
        x = noise(kernels, rows, depth)
        out = noise(kernels, rows, columns)
        yield Comparison(
            f"{kind} linear, {name}, {rows} rows",
            [partial(kernels.linear, x, weight, out) for weight in weights],
            [partial(torch.mm, x, weight.T, out=out) for weight in wide],
        )


class _ExpertLayer:
    """Ours routes tokens at random, and mixes. cuBLAS gets only the two products, evenly shared."""

    def __init__(self, gpu: Gpu, spec: ModelSpec, kind: str) -> None:
        self._kernels = gpu.kernels
        self._spec = spec
        self._kind = kind
        count = experts_of(spec).count
        self._shapes = [linear_shapes(spec)[name] for name in ("gate_up", "down")]
        ones = [(inputs.matrix(kind, *shape), torch.zeros(shape[0])) for shape in self._shapes]
        self._gate_up, self._down = (gpu.kernels.pack_experts([one] * count, count) for one in ones)

    def comparison(self, rows: int) -> Comparison:
        kernels = self._kernels
        experts = experts_of(self._spec)
        pairs = rows * experts.per_token
        x, out = noise(kernels, 2, rows, self._spec.hidden_size)
        activated = noise(kernels, pairs, experts.intermediate_size)
        outputs = noise(kernels, pairs, self._spec.hidden_size, dtype=torch.float32)
        routing = inputs.routing(kernels, rows, experts.per_token, experts.count)

        def layer(logits: Tensor) -> None:
            kernels.route(logits, True, routing)
            kernels.expert_linear(x, self._gate_up, routing, SwiGLU(*experts.swiglu), activated)
            kernels.expert_linear(activated, self._down, routing, None, outputs)
            kernels.mix_experts(outputs, routing, range(EXPERT_RANGES), out)

        turns = [
            noise(kernels, rows, experts.count, dtype=torch.float32) for _ in range(scaled(self._spec, 8))
        ]
        busy = min(pairs, experts.count)
        operands = [
            (noise(kernels, busy, pairs // busy, depth), noise(kernels, busy, columns, depth))
            for columns, depth in self._shapes
        ]
        return Comparison(
            f"experts, {self._kind}, {rows} rows",
            [partial(layer, logits) for logits in turns],
            [lambda: [torch.bmm(shares, weights.mT) for shares, weights in operands]],
        )


def _comparisons(gpu: Gpu, spec: ModelSpec) -> Iterator[Comparison]:
    for kind in ("mxfp4", "inexact fp8", "bfloat16"):
        yield from map(_ExpertLayer(gpu, expert_model(spec), kind).comparison, all_scaled(spec, *_ROWS))
    for name in ("qkv", "gate_up", "down"):
        yield from _quantized(gpu, spec, name, "int4")
    for kind in ("fp8", "inexact fp8", "int8 by row", "nvfp4"):
        yield from _quantized(gpu, spec, "gate_up", kind)


def run(spec: ModelSpec, report: Report) -> None:
    compare(partial(_comparisons, spec=spec), report)
