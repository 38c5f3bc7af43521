"""One layer of experts, run call by call on any back end."""

import torch

from seriatim.kernels.expert_tree import EXPERT_RANGES, experts_in
from seriatim.kernels.interface import Routing, SwiGLU
from tests.support.bits import poisoned
from tests.support.quantized import random_matrix

CLAMPED = SwiGLU(1.702, 0.8, 1.0)
ALL_RANGES = range(EXPERT_RANGES)


def route(kernels, logits, k, normalize=True, held=None):
    tokens, count = logits.shape
    held = held or range(logits.shape[1])
    ids, pairs, starts = (
        torch.full(shape, -7).int() for shape in [(tokens, k), (tokens * k,), (len(held) + 1,)]
    )
    kernels.route(
        logits, normalize, routing := Routing(count, held.start, ids, poisoned(tokens, k), pairs, starts)
    )
    return routing


class Layer:
    def __init__(self, kind, tokens, count=12, k=3, hidden=96, inner=32, gate=CLAMPED, dtype=torch.float32):
        torch.manual_seed(0)
        self.k = k
        self.inner = inner
        self.gate = gate
        self.x = torch.randn(tokens, hidden).to(dtype)
        self.logits = torch.randn(tokens, count)
        self.logits[:, 1] += 9  # One expert takes every token, and one none.
        self.logits[:, 2] -= 9

        def experts(columns, depth):
            biased = gate is CLAMPED
            return [
                (random_matrix(kind, columns, depth), torch.randn(columns) if biased else None)
                for _ in range(count)
            ]

        self.gate_up = experts(2 * inner, hidden)
        self.down = experts(hidden, inner)

    def run(self, kernels, tokens=slice(None), ranges=ALL_RANGES, **options):
        """The float32 mix of the experts in these ranges, with only those held."""
        x = self.x[tokens].to(kernels.activation_dtype)
        held = experts_in(ranges, self.logits.shape[1])
        routing = route(kernels, self.logits[tokens], self.k, held=held)
        gate_up, down = (
            kernels.pack_experts(each[held.start : held.stop], len(held))
            for each in (self.gate_up, self.down)
        )
        activated = poisoned(len(x) * self.k, self.inner, dtype=x.dtype)
        outputs = poisoned(len(activated), x.shape[1])
        mixed = poisoned(*x.shape)
        kernels.expert_linear(x, gate_up, routing, self.gate, activated, **options)
        kernels.expert_linear(activated, down, routing, None, outputs, **options)
        others = (routing.ids.flatten() < held.start) | (routing.ids.flatten() >= held.stop)
        assert outputs[others].isnan().all(), "it wrote a row of an expert that it does not hold"
        kernels.mix_experts(outputs, routing, ranges, mixed)
        return mixed
