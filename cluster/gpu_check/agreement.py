"""Each kernel against the reference, and the same bits from every tile and from prefill and decode."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from gpu_sections import inputs
from gpu_sections.shapes import expert_model, linear_shapes, scaled
from torch import Tensor

from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.interface import Gate, HeadNorm, Kernels
from seriatim.kernels.reference.backend import ReferenceKernels
from seriatim.kernels.triton.tiles import GROUPED_TILES, LINEAR_TILES, fitted
from seriatim.workers.devices.base import Device
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.host import Host
from seriatim.workers.masks import mask_words
from seriatim.workers.models.rope import make_rope
from seriatim.workers.models.spec import ModelSpec

_SAMPLERS = [
    {"temperature": 0.0, "repetition_penalty": 1.3},
    {"temperature": 1.0, "logit_bias": ((3, 5.0), (150, -2.0))},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.0, "top_p": 0.8, "frequency_penalty": 0.5, "presence_penalty": -0.3},
    {"temperature": 2.0, "min_p": 0.05, "vocab_limit": 190},
]


@dataclass(frozen=True)
class Side:
    """One back end's run of a check. Both sides draw the same numbers, rounded to the model's dtype."""

    device: Device
    spec: ModelSpec
    dtype: torch.dtype

    @property
    def kernels(self) -> Kernels:
        return self.device.kernels

    def draw(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1) -> Tensor:
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * scale
        return drawn.to(self.dtype).to(self.kernels.device, dtype or self.kernels.activation_dtype)


def linear(side: Side) -> Iterator[Tensor]:
    kernels, (columns, depth) = side.kernels, linear_shapes(side.spec)["down"]
    weight = side.draw(columns, depth, dtype=side.dtype, scale=depth**-0.5)
    packed = kernels.pack_linear(weight, side.draw(columns, dtype=side.dtype))
    for rows in scaled(side.spec, 3, 777):
        kernels.linear(side.draw(rows, depth), packed, out := inputs.poisoned(kernels, rows, columns))
        yield out


def rowwise(side: Side) -> Iterator[Tensor]:
    kernels, hidden, inner, rows = side.kernels, side.spec.hidden_size, side.spec.intermediate_size, 5
    residual = inputs.poisoned(kernels, rows, hidden, dtype=torch.float32)
    table = kernels.pack_linear(side.draw(99, hidden, dtype=side.dtype))
    kernels.embed(inputs.ints(kernels, [9, 10, 50, 108, 109]), table, 10, residual)
    gains, out = side.draw(hidden, dtype=torch.float32), inputs.poisoned(kernels, rows, hidden)
    kernels.add_rms_norm(residual, side.draw(rows, hidden), gains, 1e-6, out)
    kernels.silu_and_mul(
        side.draw(rows, 2 * inner, scale=3), activated := inputs.poisoned(kernels, rows, inner)
    )
    yield from (residual, out, activated)


def attention(side: Side) -> Iterator[Tensor]:
    """Whole prompts, then the last token of each again as a decode step, in a cache full of NaN."""
    kernels, spec, lengths = side.kernels, side.spec, scaled(side.spec, 2, 77, 513, 2700)
    cache, tables = inputs.paged(kernels, spec, side.dtype, len(lengths), max(lengths))
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    gains = side.draw(spec.head_dim, dtype=torch.float32, scale=0.2) + 1
    norm, rope = HeadNorm(gains, 2 - gains, 1e-6), make_rope(spec, max(lengths), kernels.device)
    qkv, width = side.draw(sum(lengths), linear_shapes(spec)["qkv"][0]), spec.num_heads * spec.head_dim
    sinks = side.draw(spec.num_heads, dtype=torch.float32, scale=3) if spec.sinks else None
    last = inputs.ints(kernels, lengths).cumsum(0) - 1
    for rows, spans in [(qkv, [range(n) for n in lengths]), (qkv[last], [range(n - 1, n) for n in lengths])]:
        step = inputs.batch(kernels, tables, spans)
        queries, out = (inputs.poisoned(kernels, len(rows), width) for _ in range(2))
        backwards = replace(
            rope, rows=max(lengths) - 1 - step.positions
        )  # As a multimodal rope has its own rows.
        kernels.rope_and_cache(rows, norm, backwards, step, cache, queries)
        kernels.attention(queries, cache, step, spec.head_dim**-0.5, out, spec.window, sinks)
        yield from (out, out[last]) if rows is qkv else (out,)


def windowed_attention(side: Side) -> Iterator[Tensor]:
    return attention(replace(side, spec=expert_model(side.spec)))


def four_bits(side: Side) -> Iterator[Tensor]:
    kernels, (columns, depth) = side.kernels, linear_shapes(side.spec)["qkv"]
    for kind, rows in [("int4", 3), ("shuffled", scaled(side.spec, 300)[0])]:
        weight = kernels.pack_linear(
            inputs.matrix(kind, columns, depth), side.draw(columns, dtype=side.dtype)
        )
        kernels.linear(side.draw(rows, depth), weight, out := inputs.poisoned(kernels, rows, columns))
        yield out


def experts(side: Side) -> Iterator[Tensor]:
    """A layer of five, in MXFP4 and in the model's dtype. The mix is also finished from two halves."""
    kernels, spec, count, k = side.kernels, expert_model(side.spec), 5, 2
    hidden, inner, (rows,) = spec.hidden_size, spec.experts.intermediate_size, scaled(spec, 90)
    routing = inputs.routing(kernels, rows, k, count)
    kernels.route(side.draw(rows, count, dtype=torch.float32), True, routing)
    yield from (routing.ids, routing.weights, routing.pairs, routing.starts)
    for kind in ("mxfp4", str(side.dtype).removeprefix("torch.")):
        gate_up, down = (
            kernels.pack_experts(
                (
                    (inputs.matrix(kind, *shape, seed), torch.full(shape[:1], seed / 8))
                    for seed in range(count)
                ),
                count,
            )
            for shape in [(2 * inner, hidden), (hidden, inner)]
        )
        activated, mixed = inputs.poisoned(kernels, rows * k, inner), inputs.poisoned(kernels, rows, hidden)
        outputs, halves = (
            inputs.poisoned(kernels, rows * each, hidden, dtype=torch.float32) for each in (k, 2)
        )
        kernels.expert_linear(
            side.draw(rows, hidden), gate_up, routing, Gate(*spec.experts.swiglu), activated
        )
        kernels.expert_linear(activated, down, routing, None, outputs)
        for first, half in zip((0, EXPERT_RANGES // 2), halves.split(rows), strict=True):
            kernels.mix_experts(outputs, routing, range(first, first + EXPERT_RANGES // 2), half)
        kernels.add_subtrees(halves.view(2, rows, -1), inputs.ints(kernels, [0, EXPERT_RANGES // 2]), mixed)
        yield from (activated, mixed)


def sampler(side: Side) -> Iterator[Tensor]:
    kernels, vocab, rows, history = side.kernels, side.spec.vocab_size, len(_SAMPLERS), 60
    state = inputs.sampling_state(side.device, side.spec, history, _SAMPLERS)
    seats, positions = inputs.ints(kernels, range(rows)), inputs.ints(kernels, [history] * rows)
    logits, picks = side.draw(rows, vocab, dtype=torch.float32, scale=3), inputs.ints(kernels, [-2] * rows)
    kernels.adjust_logits(logits, seats, positions, state, scores := torch.empty_like(logits))
    masks = inputs.ints(kernels, [0x5A5A5A5A] * mask_words(vocab)).view(1, -1)
    kernels.apply_mask(scores, inputs.ints(kernels, [1]), masks, vocab - 7)
    kernels.sample(scores, seats, positions, state, picks)
    kernels.logprobs(
        logits, picks, inputs.ints(kernels, [20] * rows), out := inputs.logprobs(kernels, rows, 20)
    )
    yield from (scores.clamp(min=-99), picks, *vars(out).values())
    kernels.sample(scores, seats, positions, state, picks, True)
    yield scores.clamp(min=-99)


def _error(ours: Tensor, expected: Tensor) -> float:
    """As a share of what the output's dtype allows. Integers allow nothing."""
    if not ours.is_floating_point():
        return 0.0 if ours.tolist() == expected.tolist() else float("inf")
    allowed = max(1e-5, 4 * torch.finfo(ours.dtype).eps) * float(expected.abs().max())
    return float((ours.float() - expected).abs().nan_to_num(torch.inf).max()) / allowed


def _same_bits(tensors: list[Tensor]) -> bool:
    return all(torch.equal(each.view(torch.uint8), tensors[0].view(torch.uint8)) for each in tensors[1:])


def _against_reference(check: Callable[[Side], Iterator[Tensor]], ours: Side) -> tuple[bool, str]:
    results = [torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor) for tensor in check(ours)]
    expected = check(Side(Host(ReferenceKernels()), ours.spec, ours.dtype))
    worst = max(_error(*pair) for pair in zip(results, expected, strict=True))
    if check in (attention, windowed_attention) and not _same_bits(results[1:]):
        return False, "prefill and decode give different bits"
    return worst <= 1, f"the largest error is {worst:.2f} of the limit"


def _every_tile(ours: Side, gpu: Gpu, kind: str | None) -> tuple[bool, str]:
    """In float32, so that no rounding hides a difference between the tensor cores' instructions."""
    kernels, (columns, depth), rows = (
        gpu.kernels,
        linear_shapes(ours.spec)["output"],
        scaled(ours.spec, 130)[0],
    )
    x = ours.draw(rows, depth)
    weight = kernels.pack_linear(inputs.matrix(kind, columns, depth) if kind else ours.draw(columns, depth))
    results = {}
    for tile in filter(
        None, (fitted(listed, kernels.chip) for listed in (GROUPED_TILES if kind else LINEAR_TILES))
    ):
        kernels.linear(x, weight, out := inputs.poisoned(kernels, rows, columns, dtype=torch.float32), tile)
        results[f"{tile.rows}x{tile.columns}"] = out
    first = next(iter(results))
    odd = [name for name, out in results.items() if not _same_bits([results[first], out])]
    return (
        not odd,
        f"{', '.join(odd)} differ from {first}" if odd else f"{len(results)} tiles give the same bits",
    )


def run(spec: ModelSpec) -> bool:
    print("| check | dtype | result |\n|---|---|---|")
    passed = True
    for dtype in (torch.bfloat16, torch.float16):
        ours = Side(gpu := Gpu(dtype), spec, dtype)
        checks = {
            check.__name__: partial(_against_reference, check, ours)
            for check in (linear, rowwise, attention, windowed_attention, four_bits, experts, sampler)
        }
        for kind in (None, "mxfp4" if dtype == torch.bfloat16 else "int4"):  # As they are published.
            checks[f"{kind or 'linear'} tiles"] = partial(_every_tile, ours, gpu, kind)
        for name, check in checks.items():
            try:
                good, finding = check()
            except Exception:
                good, finding = False, traceback.format_exc()
            print(f"| {name} | {dtype} | {'' if good else 'FAILED: '}{finding} |")
            passed &= good
    return passed
