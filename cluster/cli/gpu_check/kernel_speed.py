"""Each kernel beside what torch calls for the same job: cuBLAS, its fused attention, or its own kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seriatim.cluster.cli.gpu_check import inputs
from seriatim.cluster.cli.gpu_check.comparison import Comparison, compare
from seriatim.cluster.cli.gpu_check.models import all_scaled, linear_shapes, scaled
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.kernels.interface import HeadNorm
from seriatim.kernels.matrices import Linear
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.timing import copies_past_l2
from seriatim.workers.grammar.masks import mask_words
from seriatim.workers.layers.rope import make_rope
from seriatim.workers.startup.tuning.trial import noise

_LINEAR_ROWS = (1, 4, 32, 64, 128, 256, 512, 2048, 8192)


def _linear(gpu: Gpu, name: str, rows: int, columns: int, depth: int) -> Comparison:
    kernels = gpu.kernels
    weights = [noise(kernels, columns, depth) for _ in range(copies_past_l2(2 * columns * depth))]
    x = noise(kernels, rows, depth)
    out = noise(kernels, rows, columns)
    return Comparison(
        f"linear, {name}, {rows} rows",
        [partial(kernels.linear, x, Linear(weight, None, columns, depth), out) for weight in weights],
        [partial(torch.mm, x, weight.T, out=out) for weight in weights],
    )


def _attention(gpu: Gpu, spec: ModelSpec, sequences: int, length: int, decode: bool) -> Comparison:
    """Torch gets keys and values in one piece, with no block table to follow."""
    kernels = gpu.kernels
    count = 1 if decode else length
    turns = range(copies_past_l2(4 * sequences * length * spec.num_kv_heads * spec.head_dim) if decode else 1)
    paged = [inputs.paged(kernels, spec, kernels.activation_dtype, sequences, length) for _ in turns]
    for cache, _ in paged:
        cache.keys.normal_()
        cache.values.normal_()
    batch = inputs.batch(kernels, paged[0][1], [range(length - count, length)] * sequences)
    queries, out = noise(kernels, 2, sequences * count, spec.num_heads * spec.head_dim)
    heads = queries.view(sequences, count, spec.num_heads, -1).transpose(1, 2)
    fused = partial(functional.scaled_dot_product_attention, heads, is_causal=not decode, enable_gqa=True)
    whole = [noise(kernels, 2, sequences, spec.num_kv_heads, length, spec.head_dim) for _ in turns]
    return Comparison(
        f"attention, {'decode' if decode else 'prefill'}, {sequences} × {length}",
        [partial(kernels.attention, queries, cache, batch, 0.1, out) for cache, _ in paged],
        [partial(fused, keys, values) for keys, values in whole],
    )


def _rowwise(gpu: Gpu, spec: ModelSpec, rows: int) -> Iterator[Comparison]:
    kernels = gpu.kernels
    hidden = spec.hidden_size
    residual = noise(kernels, rows, hidden, dtype=torch.float32)
    gains = noise(kernels, hidden, dtype=torch.float32)
    delta, out = noise(kernels, 2, rows, hidden)
    yield Comparison(
        f"residual and norm, {rows} rows",
        [lambda: kernels.add_rms_norm(residual, delta, gains, 1e-6, out)],
        [lambda: out.copy_(functional.rms_norm(residual.add_(delta), (hidden,), gains))],
    )
    qkv, copy = noise(kernels, 2, rows, linear_shapes(spec)["qkv"][0])
    cache, tables = inputs.paged(kernels, spec, kernels.activation_dtype, 1, rows)
    norm = HeadNorm(gains[: spec.head_dim], gains[: spec.head_dim], 1e-6)
    rope = make_rope(spec, rows, kernels.device)
    batch = inputs.batch(kernels, tables, [range(rows)])
    queries = noise(kernels, rows, spec.num_heads * spec.head_dim)
    yield Comparison(
        f"rope and cache write beside a bare copy, {rows} rows",
        [lambda: kernels.rope_and_cache(qkv, norm, rope, batch, cache, queries)],
        [lambda: torch.neg(qkv, out=copy)],
    )


def _sampling(gpu: Gpu, spec: ModelSpec, rows: int) -> Iterator[Comparison]:
    kernels = gpu.kernels
    seq_indices = inputs.ints(kernels, range(rows))
    picks = seq_indices.clone()
    logits = 3 * noise(kernels, rows, spec.vocab_size, dtype=torch.float32)

    def draw(scores: Tensor) -> Tensor:
        return (scores.softmax(1) / torch.empty_like(scores).exponential_()).argmax(1)

    def nucleus() -> Tensor:
        ranked = logits.sort(1, descending=True).values
        return draw(ranked.masked_fill(ranked.softmax(1).cumsum(1) > 0.9, -torch.inf))

    def likely() -> Tensor:
        return draw(logits.masked_fill(logits < logits.amax(1, keepdim=True) - 3, -torch.inf))

    samplers: list[tuple[str, dict[str, Any], Callable[[], Tensor]]] = [
        ("greedy", {}, lambda: logits.argmax(1)),
        ("temperature", {"temperature": 1.0}, lambda: draw(logits)),
        ("top-p", {"temperature": 1.0, "top_p": 0.9}, nucleus),
        ("top-k", {"temperature": 1.0, "top_k": 20}, lambda: draw(logits.topk(20).values)),
        ("min-p", {"temperature": 1.0, "min_p": 0.05}, likely),
    ]
    for name, settings, theirs in samplers:
        state = inputs.sampling_state(gpu, spec, 2, [settings] * rows)
        ours = partial(kernels.sample, logits, seq_indices, seq_indices, state, picks)
        yield Comparison(f"sampler, {name}, {rows} rows", [ours], [theirs])
    five = inputs.ints(kernels, [5] * rows)
    out = inputs.logprobs(kernels, rows, 5)
    yield Comparison(
        f"log-softmax and top 5, {rows} rows",
        [lambda: kernels.logprobs(logits, seq_indices, five, out)],
        [lambda: logits.log_softmax(1).topk(5).values],
    )


def _adjusting(gpu: Gpu, spec: ModelSpec, rows: int) -> Iterator[Comparison]:
    kernels = gpu.kernels
    seq_indices = inputs.ints(kernels, range(rows))
    length = scaled(spec, 1024)
    logits, scores = noise(kernels, 2, rows, spec.vocab_size, dtype=torch.float32)
    state = inputs.sampling_state(gpu, spec, length, [{"frequency_penalty": 0.5}] * rows)
    positions = inputs.ints(kernels, [length] * rows)
    output = state.history[:rows, length // 2 : length].long()
    yield Comparison(
        f"penalties, {rows} rows",
        [lambda: kernels.adjust_logits(logits, seq_indices, positions, state, scores)],
        [lambda: scores.copy_(logits).scatter_(1, output, -0.5, reduce="add")],
    )
    masks = inputs.ints(kernels, [0x55555555] * mask_words(spec.vocab_size)).repeat(rows, 1)
    banned = logits > 0
    yield Comparison(
        f"mask, {rows} rows",
        [lambda: kernels.apply_mask(scores, seq_indices, masks, spec.vocab_size)],
        [lambda: scores.masked_fill_(banned, -torch.inf)],
    )
    table = noise(kernels, spec.vocab_size, spec.hidden_size)
    out = noise(kernels, rows, spec.hidden_size)
    yield Comparison(
        f"embedding, {rows} rows",
        [lambda: kernels.embed(seq_indices, Linear(table, None, spec.vocab_size, spec.hidden_size), 0, out)],
        [lambda: table.index_select(0, seq_indices)],
    )


def _comparisons(gpu: Gpu, spec: ModelSpec) -> Iterator[Comparison]:
    for name, shape in linear_shapes(spec).items():
        for rows in all_scaled(spec, *(rows for rows in _LINEAR_ROWS if name != "logits" or rows <= 256)):
            yield _linear(gpu, name, rows, *shape)
    for sequences, length in [(4, 1024), (64, 1024), (1, 32768)]:
        yield _attention(gpu, spec, scaled(spec, sequences), scaled(spec, length), decode=True)
    for length in all_scaled(spec, 512, 2048, 8192):
        yield _attention(gpu, spec, 1, length, decode=False)
    for rows in all_scaled(spec, 4, 2048):
        yield from _rowwise(gpu, spec, rows)
    for rows in all_scaled(spec, 4, 256):
        yield from _sampling(gpu, spec, rows)
        yield from _adjusting(gpu, spec, rows)


def run(spec: ModelSpec, report: Report) -> None:
    compare(partial(_comparisons, spec=spec), report)
