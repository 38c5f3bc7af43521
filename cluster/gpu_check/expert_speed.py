"""Four-bit linear layers and whole layers of experts, beside cuBLAS on the same weights in bfloat16."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from gpu_sections import inputs
from gpu_sections.shapes import expert_model, linear_shapes, scaled
from gpu_sections.timing import bytes_per_microsecond, copies_past_l2, microseconds

from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.interface import Gate, Linear
from seriatim.kernels.triton.tiles import LinearTile
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.models.spec import ModelSpec

ROWS = (1, 4, 32, 256, 2048, 8192)


def _bytes(weight: Linear) -> int:
    return sum(tensor.nbytes for tensor in weight.tensors.values())


class FourBitProblem:
    def __init__(self, gpu: Gpu, columns: int, depth: int) -> None:
        self._gpu, self._shape = gpu, (columns, depth)
        first = gpu.kernels.pack_linear(inputs.matrix("int4", columns, depth))
        self.read_bytes = _bytes(first)
        self._weights = [
            replace(first, packed=first.packed.clone()) for _ in range(copies_past_l2(self.read_bytes))
        ]

    def ours(self, rows: int, tile: LinearTile | None = None) -> float:
        kernels = self._gpu.kernels
        out, x = (inputs.noise(kernels, rows, width) for width in self._shape)
        return microseconds(self._gpu, lambda weight: kernels.linear(x, weight, out, tile), *self._weights)

    def cublas(self, rows: int) -> float:
        kernels, (columns, depth) = self._gpu.kernels, self._shape
        x, weights = (
            inputs.noise(kernels, rows, depth),
            inputs.noise(kernels, copies_past_l2(2 * columns * depth), columns, depth),
        )
        return microseconds(self._gpu, lambda weight: x @ weight.T, *weights)


class ExpertProblem:
    """Tokens go to experts at random. Routing, both products and the mix are timed together."""

    def __init__(self, gpu: Gpu, spec: ModelSpec, kind: str) -> None:
        self._gpu, self._experts, self._hidden = gpu, spec.experts, spec.hidden_size
        count, inner = self._experts.count, self._experts.intermediate_size
        self._shapes = [(2 * inner, self._hidden), (self._hidden, inner)]
        ones = [(inputs.matrix(kind, *shape), torch.zeros(shape[0])) for shape in self._shapes]
        self._gate_up, self._down = (gpu.kernels.pack_experts([one] * count, count) for one in ones)
        self.read_bytes = 0

    def ours(self, rows: int, tile: LinearTile | None = None) -> float:
        kernels, experts, pairs = self._gpu.kernels, self._experts, rows * self._experts.per_token
        x, out = (inputs.noise(kernels, rows, self._hidden) for _ in range(2))
        activated = inputs.noise(kernels, pairs, experts.intermediate_size)
        outputs = inputs.noise(kernels, pairs, self._hidden, dtype=torch.float32)
        routing = inputs.routing(kernels, rows, experts.per_token, experts.count)

        def layer(logits: torch.Tensor) -> None:
            kernels.route(logits, True, routing)
            kernels.expert_linear(x, self._gate_up, routing, Gate(*experts.swiglu), activated, tile)
            kernels.expert_linear(activated, self._down, routing, None, outputs, tile)
            kernels.mix_experts(outputs, routing, range(EXPERT_RANGES), out)

        # Turns pick different experts, or a few rows would find theirs in L2.
        took = microseconds(
            self._gpu, layer, *inputs.noise(kernels, 8, rows, experts.count, dtype=torch.float32)
        )
        busy = int((routing.starts.diff() > 0).sum())
        self.read_bytes = (_bytes(self._gate_up) + _bytes(self._down)) * busy // experts.count
        return took

    def cublas(self, rows: int) -> float:
        """Only the two products, batched over experts that have equally many rows."""
        kernels, pairs = self._gpu.kernels, rows * self._experts.per_token
        busy = min(pairs, self._experts.count)
        operands = [
            (inputs.noise(kernels, busy, pairs // busy, depth), inputs.noise(kernels, busy, columns, depth))
            for columns, depth in self._shapes
        ]
        return microseconds(self._gpu, lambda: [torch.bmm(x, weight.mT) for x, weight in operands])


def problems(gpu: Gpu, spec: ModelSpec) -> Iterator[tuple[str, FourBitProblem | ExpertProblem]]:
    for kind in ("mxfp4", "bfloat16"):
        yield f"experts, {kind}", ExpertProblem(gpu, expert_model(spec), kind)
    for name in ("qkv", "gate_up", "down"):
        yield f"int4 linear, {name}", FourBitProblem(gpu, *linear_shapes(spec)[name])


def run(spec: ModelSpec) -> bool:
    gpu = Gpu(torch.bfloat16)
    bandwidth = bytes_per_microsecond(gpu)
    print("| kernel | rows | ours, µs | cuBLAS, µs | our speed | reading the weights, µs |")
    print("|---|---|---|---|---|---|")
    for name, problem in problems(gpu, spec):
        for rows in scaled(spec, *ROWS):
            ours, theirs = problem.ours(rows), problem.cublas(rows)
            times = f"{ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}× | {problem.read_bytes / bandwidth:.1f}"
            print(f"| {name} | {rows} | {times} |")
    return True
