"""Each kernel against the reference, and the same bits from every tile and from prefill and decode."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seriatim.cluster.cli.gpu_check import inputs
from seriatim.cluster.cli.gpu_check.inputs import Side
from seriatim.cluster.cli.gpu_check.layer_checks import LAYER_CHECKS, TWICE_COMPUTED
from seriatim.cluster.cli.gpu_check.models import all_scaled, expert_model, experts_of, linear_shapes, scaled
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.interface import HeadNorm, Kernels, SwiGLU
from seriatim.kernels.matrices import Linear
from seriatim.kernels.reference.backend import ReferenceKernels
from seriatim.kernels.triton.matmul_calls import kernel_of
from seriatim.kernels.triton.tile_set import Matmul
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.host import Host
from seriatim.workers.grammar.masks import mask_words
from seriatim.workers.layers.rope import make_rope
from seriatim.workers.startup.tuning.trial import MatmulTrial, same_bits

_SAMPLERS: list[dict[str, Any]] = [
    {"temperature": 0.0, "repetition_penalty": 1.3},
    {"temperature": 1.0, "logit_bias": ((3, 5.0), (150, -2.0))},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.0, "top_p": 0.8, "frequency_penalty": 0.5, "presence_penalty": -0.3},
    {"temperature": 2.0, "min_p": 0.05, "vocab_limit": 190},
]


def linear(side: Side) -> Iterator[Tensor]:
    kernels = side.kernels
    columns, depth = linear_shapes(side.spec)["down"]
    weight = side.draw(columns, depth, dtype=side.dtype, scale=depth**-0.5)
    bias = side.draw(columns, dtype=side.dtype)
    for rows in all_scaled(side.spec, 3, 777):
        out = inputs.poisoned(kernels, rows, columns)
        gated = inputs.poisoned(kernels, rows, columns // 2)
        kernels.linear(side.draw(rows, depth), kernels.pack_linear(weight, bias), out)
        kernels.gated_linear(side.draw(rows, depth), kernels.pack_gate_up(weight, bias), gated)
        yield from (out, gated)


def rowwise(side: Side) -> Iterator[Tensor]:
    kernels = side.kernels
    hidden = side.spec.hidden_size
    tokens = inputs.ints(kernels, [9, 10, 50, 108, 109])
    rows = len(tokens)
    residual = inputs.poisoned(kernels, rows, hidden, dtype=torch.float32)
    kernels.embed(tokens, kernels.pack_linear(side.draw(99, hidden, dtype=side.dtype)), 10, residual)
    out = inputs.poisoned(kernels, rows, hidden)
    kernels.add_rms_norm(residual, side.draw(rows, hidden), side.draw(hidden, dtype=torch.float32), 1e-6, out)
    activated = inputs.poisoned(kernels, rows, side.spec.intermediate_size)
    kernels.silu_and_mul(side.draw(rows, 2 * side.spec.intermediate_size, scale=3), activated)
    yield from (residual, out, activated)


def attention(side: Side) -> Iterator[Tensor]:
    """Whole prompts, then the last token of each again as a decode step, in a cache full of NaN."""
    kernels = side.kernels
    spec = side.spec
    lengths = all_scaled(spec, 2, 77, 513, 2700)
    cache, tables = inputs.paged(kernels, spec, side.dtype, len(lengths), max(lengths))
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    gains = side.draw(spec.head_dim, dtype=torch.float32, scale=0.2) + 1
    norm = HeadNorm(gains, 2 - gains, 1e-6)
    rope = make_rope(spec, max(lengths), kernels.device)
    qkv = side.draw(sum(lengths), linear_shapes(spec)["qkv"][0])
    width = spec.num_heads * spec.head_dim
    sinks = side.draw(spec.num_heads, dtype=torch.float32, scale=3) if spec.widest_window else None
    last = inputs.ints(kernels, lengths).cumsum(0) - 1
    for rows, spans in [(qkv, [range(n) for n in lengths]), (qkv[last], [range(n - 1, n) for n in lengths])]:
        step = inputs.batch(kernels, tables, spans)
        queries, out = (inputs.poisoned(kernels, len(rows), width) for _ in range(2))
        # As a multimodal rope does, it has rows of its own.
        backwards = replace(rope, rows=max(lengths) - 1 - step.positions)
        kernels.rope_and_cache(rows, norm, backwards, step, cache, queries)
        kernels.attention(queries, cache, step, spec.head_dim**-0.5, out, spec.widest_window, sinks)
        yield from (out, out[last]) if rows is qkv else (out,)


def windowed_attention(side: Side) -> Iterator[Tensor]:
    return attention(replace(side, spec=expert_model(side.spec)))


def quantized(side: Side) -> Iterator[Tensor]:
    kernels = side.kernels
    columns, depth = linear_shapes(side.spec)["qkv"]
    for kind, rows in [*((kind, 3) for kind in inputs.QUANTIZED_KINDS), ("shuffled", scaled(side.spec, 300))]:
        weight = kernels.pack_linear(
            inputs.matrix(kind, columns, depth), side.draw(columns, dtype=side.dtype)
        )
        out = inputs.poisoned(kernels, rows, columns)
        kernels.linear(side.draw(rows, depth), weight, out)
        yield out


def _stack(kernels: Kernels, kind: str, shape: tuple[int, int], count: int) -> Linear:
    each = ((inputs.matrix(kind, *shape, seed), torch.full(shape[:1], seed / 8)) for seed in range(count))
    return kernels.pack_experts(each, count)


def experts(side: Side) -> Iterator[Tensor]:
    """A layer of three, in MXFP4, FP8 and the model's dtype. It is mixed from two halves, and whole."""
    kernels = side.kernels
    spec = expert_model(side.spec)
    hidden = spec.hidden_size
    count = 3
    k = 2
    rows = scaled(spec, 90)
    routing = inputs.routing(kernels, rows, k, count)
    kernels.route(side.draw(rows, count, dtype=torch.float32), True, routing)
    yield from (routing.ids, routing.weights, routing.pairs, routing.starts)
    for kind in ("mxfp4", "inexact fp8", str(side.dtype).removeprefix("torch.")):
        gate_up, down = (
            _stack(kernels, kind, linear_shapes(spec)[name], count) for name in ("gate_up", "down")
        )
        activated = inputs.poisoned(kernels, rows * k, spec.intermediate_size)
        outputs = inputs.poisoned(kernels, rows * k, hidden, dtype=torch.float32)
        gate = SwiGLU(*experts_of(spec).swiglu)
        kernels.expert_linear(side.draw(rows, hidden), gate_up, routing, gate, activated)
        kernels.expert_linear(activated, down, routing, None, outputs)

        halves = inputs.poisoned(kernels, 2, rows, hidden, dtype=torch.float32)
        firsts = [0, EXPERT_RANGES // 2]
        for first, half in zip(firsts, halves, strict=True):
            kernels.mix_experts(outputs, routing, range(first, first + EXPERT_RANGES // 2), half)
        mixed, normed = inputs.poisoned(kernels, 2, rows, hidden)
        kernels.add_subtrees(halves, inputs.ints(kernels, firsts), mixed)
        residual = side.draw(rows, hidden, dtype=torch.float32)
        kernels.mix_and_norm(outputs, routing, residual, side.draw(hidden, dtype=torch.float32), 1e-6, normed)
        yield from (activated, mixed, normed)


def sampler(side: Side) -> Iterator[Tensor]:
    kernels = side.kernels
    vocab = side.spec.vocab_size
    rows = len(_SAMPLERS)
    history = 60
    state = inputs.sampling_state(side.device, side.spec, history, _SAMPLERS)
    seq_indices = inputs.ints(kernels, range(rows))
    positions = inputs.ints(kernels, [history] * rows)
    logits = side.draw(rows, vocab, dtype=torch.float32, scale=3)
    scores = torch.empty_like(logits)
    kernels.adjust_logits(logits, seq_indices, positions, state, scores)
    masks = inputs.ints(kernels, [0x5A5A5A5A] * mask_words(vocab)).view(1, -1)
    kernels.apply_mask(scores, inputs.ints(kernels, [1]), masks, vocab - 7)
    picks = inputs.ints(kernels, [-2] * rows)
    kernels.sample(scores, seq_indices, positions, state, picks)
    out = inputs.logprobs(kernels, rows, 20)
    kernels.logprobs(logits, picks, inputs.ints(kernels, [20] * rows), out)
    yield from (scores.clamp(min=-99), picks, *vars(out).values())
    kernels.sample(scores, seq_indices, positions, state, picks, True)
    yield scores.clamp(min=-99)


def _error(ours: Tensor, expected: Tensor) -> float:
    """As a share of what the output's dtype allows. Integers allow nothing."""
    if not ours.is_floating_point():
        return 0.0 if ours.tolist() == expected.tolist() else float("inf")
    allowed = max(1e-5, 4 * torch.finfo(ours.dtype).eps) * float(expected.abs().max())
    return float((ours.float() - expected).abs().nan_to_num(torch.inf).max()) / allowed


def _against_reference(check: Callable[[Side], Iterator[Tensor]], ours: Side) -> tuple[bool, str]:
    results = [torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor) for tensor in check(ours)]
    expected = check(Side(Host(ReferenceKernels()), ours.spec, ours.dtype))
    worst = max(_error(*pair) for pair in zip(results, expected, strict=True))
    if check in (attention, windowed_attention, *TWICE_COMPUTED) and not same_bits(results[1], results[2]):
        return False, "prefill and decode give different bits"
    return worst <= 1, f"the largest error is {worst:.2f} of the limit"


def _tile_results(gpu: Gpu, spec: ModelSpec, kind: str) -> dict[str, Tensor]:
    """In float32, so that no rounding hides a difference between the tensor cores' instructions."""
    kernels = gpu.kernels
    shape = linear_shapes(spec)["output"]
    weight = kernels.pack_linear(inputs.matrix(kind, *shape))
    kernel = kernel_of(weight)
    trial = MatmulTrial(kernels, Matmul(kernel, kind, scaled(spec, 130), *shape, float32_out=True), [weight])
    return {str(tile): trial.result(tile) for tile in kernels.tiles.allowed(kernel)}


def _every_tile(gpu: Gpu, spec: ModelSpec, kind: str) -> tuple[bool, str]:
    *others, (smallest, expected) = _tile_results(gpu, spec, kind).items()
    if odd := [name for name, result in others if not same_bits(result, expected)]:
        return False, f"{', '.join(odd)} differ from {smallest}"
    return True, f"{len(others) + 1} tiles give the same bits"


def _check_dtype(spec: ModelSpec, dtype: str, quantized_kinds: tuple[str, ...], report: Report) -> None:
    gpu = Gpu(getattr(torch, dtype))
    ours = Side(gpu, spec, getattr(torch, dtype))
    kinds = (dtype, *quantized_kinds)
    computations = (
        linear,
        rowwise,
        attention,
        windowed_attention,
        quantized,
        experts,
        sampler,
        *LAYER_CHECKS,
    )
    with gpu.kernels.compiling():
        for kind in kinds:
            _tile_results(gpu, spec, kind)
        for computation in computations:
            list(computation(ours))
    checks = {f"{kind} tiles": partial(_every_tile, gpu, spec, kind) for kind in kinds}
    checks |= {each.__name__: partial(_against_reference, each, ours) for each in computations}
    for name, check in checks.items():
        with report.attempt(f"{name} in {dtype}"):
            passed, finding = check()
            report.row(check=name, dtype=dtype, result=finding)
            if not passed:
                report.fail(f"{name} in {dtype}: {finding}")


def run(spec: ModelSpec, report: Report) -> None:
    """Each format's tiles are tried in the dtype that it is published in."""
    _check_dtype(spec, "bfloat16", ("mxfp4", "nvfp4", "inexact fp8"), report)
    _check_dtype(spec, "float16", ("int4", "int8"), report)
