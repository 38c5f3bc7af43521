"""The kernels of adapters and of some families' layers, beside the nearest thing that torch has."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from seriatim.cluster.cli.gpu_check import inputs, layer_checks
from seriatim.cluster.cli.gpu_check.comparison import Comparison, compare
from seriatim.cluster.cli.gpu_check.inputs import Side
from seriatim.cluster.cli.gpu_check.models import all_scaled, linear_shapes, scaled
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.kernels.elementwise import GELU_GATE
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.startup.tuning.trial import noise


def _adapters(side: Side, rows: int) -> Comparison:
    kernels = side.kernels
    columns, depth = linear_shapes(side.spec)["down"]
    shapes = [(rows, depth), (rows, columns), (depth, layer_checks.RANK), (layer_checks.RANK, columns)]
    x, out, a, b = (noise(kernels, *shape) for shape in shapes)
    stack = layer_checks.lora_of(side, columns, depth)
    return Comparison(
        f"{layer_checks.NUM_ADAPTERS} adapters beside torch's one, {rows} rows",
        [partial(kernels.add_lora, x, stack, layer_checks.adapters_in_turn(side, rows), out)],
        [lambda: out.addmm_(x @ a, b)],
    )


def _rowwise(side: Side, rows: int) -> Iterator[Comparison]:
    kernels = side.kernels
    spec = side.spec
    gate, up, out = noise(kernels, 3, rows, spec.intermediate_size)
    yield Comparison(
        f"GELU gate, {rows} rows",
        [partial(kernels.elementwise, GELU_GATE, gate, up, out)],
        [lambda: torch.mul(functional.gelu(gate, approximate="tanh"), up, out=out)],
    )
    heads, normed = noise(kernels, 2, rows, spec.num_heads, spec.head_dim)
    gains = noise(kernels, spec.head_dim)
    yield Comparison(
        f"norm of each head, {rows} rows",
        [partial(kernels.rms_norm, heads, gains.float(), 1e-6, normed)],
        [partial(functional.rms_norm, heads, gains.shape, gains)],
    )


def _delta_rule(side: Side, sequences: int, count: int) -> Comparison:
    """Torch has none, so it only moves the same bytes."""
    net = layer_checks.DeltaNet(side, sequences)
    net.state.inputs.zero_()
    matrices = net.state.matrices.zero_()
    x, gates, out = (noise(side.kernels, sequences * count, width) for width in (*net.widths, net.out_width))
    batch = net.batch([range(1, 1 + count)] * sequences)
    return Comparison(
        f"delta rule beside a bare copy, {sequences} × {count}",
        [partial(side.kernels.gated_delta, x, gates, net.weights, batch, net.state, out)],
        [lambda: (matrices.neg_(), x.neg_())],
    )


def _attention(side: Side, kind: str, sequences: int, length: int, count: int) -> Comparison:
    """Torch gets bfloat16 keys and values in one piece, and a decode's heads as so many queries.

    Its values are as wide as the keys, which for a latent cache is an eighth wider than ours.
    """
    kernels = side.kernels
    shape, cache, tables = layer_checks.paged_as(side, kind, sequences, length)
    cache.keys.zero_()
    cache.values.zero_()
    batch = inputs.batch(kernels, tables, [range(length - count, length)] * sequences)
    queries, out = (
        noise(kernels, sequences * count, shape.heads * d) for d in (shape.head_dim, cache.value_dim)
    )
    keys = noise(kernels, sequences, shape.kv_heads, length, shape.head_dim)
    heads = queries.view(sequences, shape.kv_heads if count == 1 else shape.heads, -1, shape.head_dim)
    values = keys.clone()
    fused = partial(functional.scaled_dot_product_attention, is_causal=count > 1, enable_gqa=count > 1)
    return Comparison(
        f"{kind} attention, {'decode' if count == 1 else 'prefill'}, {sequences} × {length}",
        [partial(kernels.attention, queries, cache, batch, 0.1, out)],
        [partial(fused, heads, keys, values)],
    )


def _comparisons(gpu: Gpu, spec: ModelSpec) -> Iterator[Comparison]:
    side = Side(gpu, spec, gpu.kernels.activation_dtype)
    streams, length = scaled(spec, 64), scaled(spec, 2048)
    for rows in all_scaled(spec, 32, 2048):
        yield _adapters(side, rows)
        yield from _rowwise(side, rows)
    yield _delta_rule(side, streams, 1)
    yield _delta_rule(side, 1, length)
    for kind in layer_checks.CACHES:
        yield _attention(side, kind, streams, length, 1)
        yield _attention(side, kind, 1, length, length)


def run(spec: ModelSpec, report: Report) -> None:
    compare(partial(_comparisons, spec=spec), report)
