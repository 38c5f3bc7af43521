"""Runs of the kernels that only adapters and some families use, at the sizes of published models."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from seriatim.cluster.cli.gpu_check import inputs
from seriatim.cluster.cli.gpu_check.inputs import Side
from seriatim.cluster.cli.gpu_check.models import all_scaled, is_toy, linear_shapes, scaled
from seriatim.kernels.elementwise import ADD, COPY, GELU_GATE, MULTIPLY, SIGMOID_GATE, Elementwise, Kind
from seriatim.kernels.interface import AttentionMetadata, KVCache, Rope, Scoring
from seriatim.kernels.lora import Groups, Lora, LowRank
from seriatim.kernels.recurrent import NO_SLOT, DeltaWeights, RecurrentState
from seriatim.workers.config.cache import RecurrentCache

NUM_ADAPTERS = 8
RANK = 16


class CacheShape(NamedTuple):
    """Query heads, and the cache that they read."""

    heads: int
    kv_heads: int
    head_dim: int
    latent_dim: int = 0
    is_fp8: bool = False


# Each at a real size, and at a toy's. The first is a rank's eighth of DeepSeek-V3, and the second Gemma 4's.
CACHES = {
    "latent": (CacheShape(16, 1, 576, 512), CacheShape(2, 1, 48, 32)),
    "wide": (CacheShape(16, 2, 512), CacheShape(2, 1, 32)),
    "FP8": (CacheShape(32, 8, 128, is_fp8=True), CacheShape(2, 1, 16, is_fp8=True)),
}
_DELTA_NETS = (
    RecurrentCache(16, 32, 128, 128, 4),
    RecurrentCache(1, 2, 16, 16, 4),
)  # Qwen3.5's, and a toy's.


def elementwise(side: Side) -> Iterator[Tensor]:
    kernels = side.kernels
    shape = (5, side.spec.hidden_size)
    capped = Elementwise(Kind.SOFTCAP, limit=3.0)
    for operation in (COPY, capped, ADD, MULTIPLY, SIGMOID_GATE, GELU_GATE):
        other = None if operation in (COPY, capped) else side.draw(*shape).flip(0)
        kernels.elementwise(
            operation, side.draw(*shape, scale=3), other, out := inputs.poisoned(kernels, *shape)
        )
        yield out
    heads = (5, 3, side.spec.head_dim)
    gains = side.draw(heads[2], dtype=torch.float32)
    kernels.rms_norm(side.draw(*heads), gains, 1e-6, out := inputs.poisoned(kernels, *heads))
    yield out


def lora_of(side: Side, columns: int, depth: int) -> Lora:
    stack = Lora.empty(NUM_ADAPTERS, [columns], depth, RANK, side.dtype, side.kernels.device)
    a, b = (inputs.drawn(NUM_ADAPTERS, *shape).to(side.dtype) for shape in [(RANK, depth), (columns, RANK)])
    scales = torch.full((RANK,), (RANK * depth) ** -0.5)
    stack.place(0, NUM_ADAPTERS, stack.packed([[LowRank(*pair, scales)] for pair in zip(a, b, strict=True)]))
    return stack


def adapters_in_turn(side: Side, rows: int) -> Groups:
    groups = [range(slot, rows, NUM_ADAPTERS) for slot in range(NUM_ADAPTERS)]
    starts = [sum(map(len, groups[:slot])) for slot in range(NUM_ADAPTERS + 1)]
    return Groups(*(inputs.ints(side.kernels, each) for each in (starts, [row for g in groups for row in g])))


def adapters(side: Side) -> Iterator[Tensor]:
    """A batch, then its first row alone."""
    columns, depth = linear_shapes(side.spec)["down"]
    stack = lora_of(side, columns, depth)
    rows = scaled(side.spec, 200)
    for count in (rows, 1):
        out = side.draw(rows, columns)[:count]
        side.kernels.add_lora(side.draw(rows, depth)[:count], stack, adapters_in_turn(side, count), out)
        yield from (out, out[:1]) if count > 1 else (out,)


def grouped_routing(side: Side) -> Iterator[Tensor]:
    """As DeepSeek-V3's. The pairs are then grouped by adapter too."""
    kernels = side.kernels
    count, k, groups = (8, 2, (4, 2)) if is_toy(side.spec) else (256, 8, (8, 4))
    rows = scaled(side.spec, 90)
    bias = side.draw(count, dtype=torch.float32, scale=0.25)
    routing = inputs.routing(kernels, rows, k, count)
    kernels.route(
        side.draw(rows, count, dtype=torch.float32), True, routing, Scoring(bias + 2, bias, *groups)
    )
    by_adapter = Groups(inputs.ints(kernels, [0] * (2 * count + 1)), inputs.ints(kernels, [0] * rows * k))
    kernels.group_by_adapter(inputs.ints(kernels, [row % 2 for row in range(rows)]), routing, by_adapter)
    yield from (routing.ids, routing.weights, routing.pairs, *by_adapter)


class DeltaNet:
    """One layer's weights, and a state for each of some sequences."""

    def __init__(self, side: Side, sequences: int) -> None:
        self._side = side
        shape = _DELTA_NETS[is_toy(side.spec)]
        held, matrices = shape.shapes(shape.key_heads)
        self.widths = (held[1], 2 * shape.value_heads)  # Of its inputs and its gates.
        self.out_width = shape.value_heads * shape.value_size
        rates = side.draw(2, shape.value_heads, dtype=torch.float32)
        self.weights = DeltaWeights(side.draw(shape.taps, held[1], dtype=torch.float32), *rates)
        states = (inputs.poisoned(side.kernels, sequences, *s, dtype=torch.float32) for s in (held, matrices))
        self.state = RecurrentState(*states)

    def batch(self, spans: list[range]) -> AttentionMetadata:
        kernels = self._side.kernels
        slots = [
            slot
            for own, span in enumerate(spans)
            for at in span
            for slot in (
                own if at == span.start > 0 else NO_SLOT,
                own if at == span[-1] else NO_SLOT,
                NO_SLOT,
            )
        ]
        batch = inputs.batch(kernels, inputs.ints(kernels, [0])[None], spans)
        return replace(batch, state_slots=inputs.ints(kernels, slots).view(-1, 3))


def delta_rule(side: Side) -> Iterator[Tensor]:
    """A whole prompt, then all but its last token, and that as a decode."""
    length = scaled(side.spec, 70)
    net = DeltaNet(side, 1)
    x, gates = (side.draw(length, width) for width in net.widths)
    for span in (range(length), range(length - 1), range(length - 1, length)):
        rows = slice(span.start, span.stop)
        out = inputs.poisoned(side.kernels, len(span), net.out_width)
        side.kernels.gated_delta(x[rows], gates[rows], net.weights, net.batch([span]), net.state, out)
        if span.stop == length:
            yield from (out, out[-1:]) if span.start == 0 else (out,)


def paged_as(side: Side, kind: str, sequences: int, length: int) -> tuple[CacheShape, KVCache, Tensor]:
    shape = CACHES[kind][is_toy(side.spec)]
    tables = inputs.block_tables(side.kernels, sequences, length)
    stored = torch.float8_e4m3fn if shape.is_fp8 else side.dtype
    sizes = (tables.numel(), inputs.BLOCK_SIZE, shape.kv_heads, shape.head_dim)
    return shape, side.kernels.new_cache(*sizes, stored, shape.latent_dim), tables


def _attention(side: Side, kind: str) -> Iterator[Tensor]:
    """Whole prompts, then the last token of each again as a decode. No head is rotated."""
    kernels = side.kernels
    lengths = all_scaled(side.spec, 2, 77, 600)
    shape, cache, tables = paged_as(side, kind, len(lengths), max(lengths))
    stored_heads = shape.kv_heads * (1 if shape.latent_dim else 2)
    qkv = side.draw(sum(lengths), (shape.heads + stored_heads) * shape.head_dim)
    ones = torch.ones(max(lengths), shape.head_dim // 8, device=kernels.device)
    last = inputs.ints(kernels, lengths).cumsum(0) - 1
    for rows, spans in [(qkv, [range(n) for n in lengths]), (qkv[last], [range(n - 1, n) for n in lengths])]:
        step = inputs.batch(kernels, tables, spans)
        queries = inputs.poisoned(kernels, len(rows), shape.heads * shape.head_dim)
        out = inputs.poisoned(kernels, len(rows), shape.heads * cache.value_dim)
        kernels.rope_and_cache(rows, None, Rope(ones, ones * 0), step, cache, queries)
        kernels.attention(queries, cache, step, shape.head_dim**-0.5, out)
        yield from (out, out[last]) if rows is qkv else (out,)


def latent_attention(side: Side) -> Iterator[Tensor]:
    return _attention(side, "latent")


def wide_attention(side: Side) -> Iterator[Tensor]:
    return _attention(side, "wide")


def fp8_attention(side: Side) -> Iterator[Tensor]:
    return _attention(side, "FP8")


# The second and third results of each of these are the same tokens, from a prompt and from a decode.
TWICE_COMPUTED = (adapters, delta_rule, latent_attention, wide_attention, fp8_attention)
LAYER_CHECKS = (elementwise, grouped_routing, *TWICE_COMPUTED)
