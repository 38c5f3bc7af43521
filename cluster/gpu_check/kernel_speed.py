"""Each kernel beside what torch calls for the same job: cuBLAS, its fused attention, or its own kernels."""

from collections.abc import Iterator
from functools import partial

import torch
from gpu_sections import inputs
from gpu_sections.shapes import linear_shapes, scaled
from gpu_sections.timing import copies_past_l2, microseconds
from torch import Tensor
from torch.nn import functional

from seriatim.kernels.interface import HeadNorm, Linear
from seriatim.kernels.triton.tiles import LinearTile
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.masks import mask_words
from seriatim.workers.models.rope import make_rope
from seriatim.workers.models.spec import ModelSpec

LINEAR_ROWS = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
_LINEAR_TARGET = 0.9
Timing = tuple[str, float, float]  # What ran, our microseconds, and torch's.


class LinearProblem:
    def __init__(self, gpu: Gpu, rows: int, columns: int, depth: int) -> None:
        self._gpu, kernels = gpu, gpu.kernels
        self._weights = [
            inputs.noise(kernels, columns, depth) for _ in range(copies_past_l2(2 * columns * depth))
        ]
        self._x, self._out = inputs.noise(kernels, rows, depth), inputs.noise(kernels, rows, columns)

    def ours(self, tile: LinearTile | None = None) -> float:
        def work(weight: Tensor) -> None:
            self._gpu.kernels.linear(self._x, Linear(weight, None, *weight.shape), self._out, tile)

        return microseconds(self._gpu, work, *self._weights)

    def cublas(self) -> float:
        return microseconds(
            self._gpu, lambda weight: torch.mm(self._x, weight.T, out=self._out), *self._weights
        )


def linear_problems(gpu: Gpu, spec: ModelSpec) -> Iterator[tuple[str, int, int, LinearProblem]]:
    for name, (columns, depth) in linear_shapes(spec).items():
        for rows in scaled(spec, *(rows for rows in LINEAR_ROWS if name != "logits" or rows <= 256)):
            yield name, rows, columns, LinearProblem(gpu, rows, columns, depth)


def _attention(gpu: Gpu, spec: ModelSpec, sequences: int, length: int, decode: bool) -> Timing:
    """Torch gets keys and values in one piece, with no block table to follow."""
    kernels, count = gpu.kernels, 1 if decode else length
    turns = range(copies_past_l2(4 * sequences * length * spec.num_kv_heads * spec.head_dim) if decode else 1)
    paged = [inputs.paged(kernels, spec, kernels.activation_dtype, sequences, length) for _ in turns]
    for cache, _ in paged:
        cache.keys.normal_()
        cache.values.normal_()
    batch = inputs.batch(kernels, paged[0][1], [range(length - count, length)] * sequences)
    queries, out = (
        inputs.noise(kernels, sequences * count, spec.num_heads * spec.head_dim) for _ in range(2)
    )
    ours = microseconds(gpu, lambda each: kernels.attention(queries, each[0], batch, 0.1, out), *paged)

    heads = queries.view(sequences, count, spec.num_heads, -1).transpose(1, 2)
    fused = partial(functional.scaled_dot_product_attention, heads, is_causal=not decode, enable_gqa=True)
    whole = [inputs.noise(kernels, 2, sequences, spec.num_kv_heads, length, spec.head_dim) for _ in turns]
    theirs = microseconds(gpu, lambda each: fused(each[0], each[1]), *whole)
    return f"attention, {'decode' if decode else 'prefill'}, {sequences} × {length}", ours, theirs


def _rowwise(gpu: Gpu, spec: ModelSpec, rows: int) -> Iterator[Timing]:
    kernels, hidden, inner = gpu.kernels, spec.hidden_size, spec.intermediate_size
    residual, gains = (
        inputs.noise(kernels, *shape, dtype=torch.float32) for shape in [(rows, hidden), (hidden,)]
    )
    delta, out = inputs.noise(kernels, rows, hidden), inputs.noise(kernels, rows, hidden)
    yield (
        f"residual and norm, {rows} rows",
        microseconds(gpu, lambda: kernels.add_rms_norm(residual, delta, gains, 1e-6, out)),
        microseconds(gpu, lambda: out.copy_(functional.rms_norm(residual.add_(delta), (hidden,), gains))),
    )
    gate_up, activated = inputs.noise(kernels, rows, 2 * inner), inputs.noise(kernels, rows, inner)
    yield (
        f"gated activation, {rows} rows",
        microseconds(gpu, lambda: kernels.silu_and_mul(gate_up, activated)),
        microseconds(gpu, lambda: functional.silu(gate_up[:, :inner]) * gate_up[:, inner:]),
    )
    qkv, copy = (inputs.noise(kernels, rows, linear_shapes(spec)["qkv"][0]) for _ in range(2))
    cache, tables = inputs.paged(kernels, spec, kernels.activation_dtype, 1, rows)
    norm, rope = HeadNorm(*[gains[: spec.head_dim]] * 2, 1e-6), make_rope(spec, rows, kernels.device)
    batch, queries = (
        inputs.batch(kernels, tables, [range(rows)]),
        inputs.noise(kernels, rows, spec.num_heads * spec.head_dim),
    )
    yield (
        f"rope and cache write beside a bare copy, {rows} rows",
        microseconds(gpu, lambda: kernels.rope_and_cache(qkv, norm, rope, batch, cache, queries)),
        microseconds(gpu, lambda: torch.neg(qkv, out=copy)),
    )


def _sampling(gpu: Gpu, spec: ModelSpec, rows: int) -> Iterator[Timing]:
    kernels, seats = gpu.kernels, inputs.ints(gpu.kernels, range(rows))
    logits, picks = 3 * inputs.noise(kernels, rows, spec.vocab_size, dtype=torch.float32), seats.clone()

    def draw(scores: Tensor) -> Tensor:
        return (scores.softmax(1) / torch.empty_like(scores).exponential_()).argmax(1)

    def nucleus() -> Tensor:
        ranked = logits.sort(1, descending=True).values
        return draw(ranked.masked_fill(ranked.softmax(1).cumsum(1) > 0.9, -torch.inf))

    def likely() -> Tensor:
        return draw(logits.masked_fill(logits < logits.amax(1, keepdim=True) - 3, -torch.inf))

    for name, settings, theirs in [
        ("greedy", {}, lambda: logits.argmax(1)),
        ("temperature", {"temperature": 1.0}, lambda: draw(logits)),
        ("top-p", {"temperature": 1.0, "top_p": 0.9}, nucleus),
        ("top-k", {"temperature": 1.0, "top_k": 20}, lambda: draw(logits.topk(20).values)),
        ("min-p", {"temperature": 1.0, "min_p": 0.05}, likely),
    ]:
        state = inputs.sampling_state(gpu, spec, 2, [settings] * rows)
        ours = microseconds(gpu, partial(kernels.sample, logits, seats, seats, state, picks))
        yield f"sampler, {name}, {rows} rows", ours, microseconds(gpu, theirs)
    five, out = inputs.ints(kernels, [5] * rows), inputs.logprobs(kernels, rows, 5)
    yield (
        f"log-softmax and top 5, {rows} rows",
        microseconds(gpu, lambda: kernels.logprobs(logits, seats, five, out)),
        microseconds(gpu, lambda: logits.log_softmax(1).topk(5).values),
    )


def _adjusting(gpu: Gpu, spec: ModelSpec, rows: int) -> Iterator[Timing]:
    kernels, seats, (length,) = gpu.kernels, inputs.ints(gpu.kernels, range(rows)), scaled(spec, 1024)
    logits, scores = (inputs.noise(kernels, rows, spec.vocab_size, dtype=torch.float32) for _ in range(2))
    state = inputs.sampling_state(gpu, spec, length, [{"frequency_penalty": 0.5}] * rows)
    positions, output = (
        inputs.ints(kernels, [length] * rows),
        state.history[:rows, length // 2 : length].long(),
    )
    yield (
        f"penalties, {rows} rows",
        microseconds(gpu, lambda: kernels.adjust_logits(logits, seats, positions, state, scores)),
        microseconds(gpu, lambda: scores.copy_(logits).scatter_(1, output, -0.5, reduce="add")),
    )
    masks = inputs.ints(kernels, [0x55555555] * mask_words(spec.vocab_size)).repeat(rows, 1)
    banned = logits > 0
    yield (
        f"mask, {rows} rows",
        microseconds(gpu, lambda: kernels.apply_mask(scores, seats, masks, spec.vocab_size)),
        microseconds(gpu, lambda: scores.masked_fill_(banned, -torch.inf)),
    )
    table, out = (inputs.noise(kernels, count, spec.hidden_size) for count in (spec.vocab_size, rows))
    yield (
        f"embedding, {rows} rows",
        microseconds(gpu, lambda: kernels.embed(seats, Linear(table, None, *table.shape), 0, out)),
        microseconds(gpu, lambda: table.index_select(0, seats)),
    )


def _others(gpu: Gpu, spec: ModelSpec) -> Iterator[Timing]:
    for sequences, length in [(4, 1024), (64, 1024), (1, 32768), (1, 512), (1, 2048), (1, 8192)]:
        sizes = scaled(spec, sequences)[0], scaled(spec, length)[0]
        yield _attention(gpu, spec, *sizes, decode=sequences > 1 or length > 8192)
    for rows in scaled(spec, 4, 2048):
        yield from _rowwise(gpu, spec, rows)
    for rows in scaled(spec, 4, 256):
        yield from _sampling(gpu, spec, rows)
        yield from _adjusting(gpu, spec, rows)


def run(spec: ModelSpec) -> bool:
    """A missed target is reported, and is no failure."""
    gpu, slow = Gpu(torch.bfloat16), []
    print("| kernel, bfloat16 | ours, µs | torch, µs | our speed |\n|---|---|---|---|")

    def report(name: str, ours: float, theirs: float) -> float:
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}× |")
        return theirs / ours

    for name, rows, _, problem in linear_problems(gpu, spec):
        if report(f"linear, {name}, {rows} rows", problem.ours(), problem.cublas()) < _LINEAR_TARGET:
            slow.append(f"{name} at {rows}")
    for timing in _others(gpu, spec):
        report(*timing)
    print(f"\nLinear layers below the target of {_LINEAR_TARGET}× cuBLAS: {', '.join(slow) or 'none'}")
    return True
