"""Both back ends that serve. Triton's is interpreted, so it gets fewer tokens."""

import dataclasses

import pytest
import torch

from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.expert_tree import subtrees
from seriatim.kernels.interface import SwiGLU
from seriatim.kernels.triton import expert_calls, tiles
from seriatim.workers.distributed.sharding import split_evenly
from tests.support import interpreter
from tests.support.bits import assert_same_bits, poisoned
from tests.support.experts import ALL_RANGES, CLAMPED, Layer, route


@pytest.fixture(params=["cpu", "triton"])
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(2) if request.param == "cpu" else interpreter.kernels(torch.float32)


@pytest.mark.parametrize(
    ("count", "k", "held"), [(32, 8, None), (128, 4, range(96, 104)), (5, 5, None), (19, 1, range(3, 7))]
)
@pytest.mark.parametrize(("normalize", "in_one_program"), [(True, 8192), (True, 0), (False, 8192)])
def test_routing_agrees_with_the_reference_and_ties_go_to_the_lower_id(
    kernels, reference, monkeypatch, count, k, held, normalize, in_one_program
):
    monkeypatch.setattr(expert_calls, "PAIR_TILE", 64)
    monkeypatch.setattr(expert_calls.ExpertCalls, "one_program_logits", in_one_program)
    logits = torch.cat([3 * torch.randn(9, count), torch.randint(-1, 2, (9, count)), torch.zeros(1, count)])
    ours, expected = (route(each, logits, k, normalize, held) for each in (kernels, reference))
    assert ours.ids[-1].tolist() == list(range(k))
    for name in ("ids", "pairs", "starts"):
        assert getattr(ours, name).tolist() == getattr(expected, name).tolist()
    torch.testing.assert_close(ours.weights, expected.weights, atol=1e-6, rtol=0)
    monkeypatch.undo()
    assert_same_bits(route(kernels, logits[7:8], k, normalize).weights, ours.weights[7:8])


def test_logits_that_are_not_finite_spoil_their_own_token_alone(kernels):
    logits = torch.randn(5, 12)
    before = route(kernels, logits, 3)
    logits[0] = torch.nan
    logits[1] = torch.inf
    logits[2] = -torch.inf
    logits[3, ::2] = torch.nan
    after = route(kernels, logits, 3)
    assert sorted(after.pairs.tolist()) == list(range(15))
    assert all(ids == sorted(set(ids) & set(range(12))) for ids in after.ids.tolist())
    assert after.weights[:3].isnan().all()
    assert_same_bits(after.weights[4], before.weights[4])


@pytest.mark.parametrize(
    ("kind", "gate"), [(torch.float32, SwiGLU()), ("mxfp4", CLAMPED), (-16, SwiGLU())], ids=str
)
def test_a_layer_agrees_with_the_reference_and_a_token_has_the_same_bits_alone(
    kernels, reference, kind, gate
):
    layer = Layer(
        kind, 60 if isinstance(kernels, CpuKernels) else 35, count=6, gate=gate, hidden=96, inner=32
    )
    whole = layer.run(kernels)
    torch.testing.assert_close(whole, layer.run(reference), atol=2e-5, rtol=0)
    for tokens in (slice(33, 34), slice(3, 5)):
        assert_same_bits(layer.run(kernels, tokens), whole[tokens])


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, 8], ids=str)
def test_threads_and_odd_widths_move_no_bit_on_the_cpu(reference, kind):
    layer = Layer(kind, 110, hidden=72, inner=40)
    torch.testing.assert_close(whole := layer.run(CpuKernels(2)), layer.run(reference), atol=2e-5, rtol=0)
    assert_same_bits(layer.run(CpuKernels(1)), whole)


@pytest.mark.parametrize("kind", [torch.bfloat16, "mxfp4"], ids=str)
def test_every_triton_tile_gives_the_same_bits(reference, kind):
    layer = Layer(kind, 19, count=3, k=2, dtype=torch.bfloat16)
    kernels = interpreter.kernels(torch.bfloat16)
    first, *others = (
        layer.run(kernels, tile=tile) for tile in tiles.TILES["four-bit" if kind == "mxfp4" else "experts"]
    )
    torch.testing.assert_close(first, layer.run(reference), atol=0.02, rtol=0)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("count", [8, 12, 128])
def test_the_mix_adds_in_the_fixed_tree_at_any_number_of_ranks(kernels, reference, count):
    """The reference adds in that order too. Terms of very different sizes make any other order show."""
    routing = route(reference, torch.randn(5, count), 7)
    outputs = torch.randn(35, 40) * 10.0 ** torch.randint(-3, 4, (35, 40))
    reference.mix_experts(outputs, routing, ALL_RANGES, expected := poisoned(5, 40))
    assert not torch.equal(expected, (outputs.view(5, 7, 40) * routing.weights[..., None]).cumsum(1)[:, -1])
    for ranks in range(1, 9):
        owned = [tree for ranges in split_evenly(8, ranks) for tree in subtrees(ranges)][::-1]
        parts = poisoned(len(owned) + 1, 5, 40)
        out = poisoned(5, 40)
        for tree, part in zip(owned, parts, strict=False):
            kernels.mix_experts(outputs, routing, tree, part)
        kernels.add_subtrees(parts, torch.tensor([*(tree.start for tree in owned), -1]).int(), out)
        assert_same_bits(out, expected)


@pytest.mark.parametrize("width", [40, 2100])
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_fused_mix_and_norm_has_the_bits_of_the_two_kernels(reference, backend, width):
    kernels = CpuKernels(2) if backend == "cpu" else interpreter.kernels(torch.bfloat16)
    routing = route(reference, torch.randn(3, 12), 4)
    outputs = torch.randn(12, width)
    gains = torch.randn(width)
    residuals = torch.randn(3, width).repeat(2, 1, 1)
    mixed, expected, ours = poisoned(3, 3, width, dtype=kernels.activation_dtype)
    kernels.mix_experts(outputs, routing, ALL_RANGES, mixed)
    kernels.add_rms_norm(residuals[0], mixed, gains, 1e-5, expected, 0.3)
    kernels.mix_and_norm(outputs, routing, residuals[1], gains, 1e-5, ours, 0.3)
    assert_same_bits(ours, expected)
    assert_same_bits(residuals[1], residuals[0])


def test_ranks_that_hold_half_of_the_experts_add_up_to_the_whole(kernels):
    layer = Layer(torch.float32, 4)
    assert_same_bits(
        layer.run(kernels, ranges=range(4)) + layer.run(kernels, ranges=range(4, 8)), layer.run(kernels)
    )


def test_shapes_that_would_be_misread_are_refused(kernels):
    routing = route(kernels, torch.randn(2, 4), 2)
    weight = kernels.pack_experts([(torch.randn(8, 16), None)] * 4, 4)
    fewer = dataclasses.replace(routing, starts=routing.starts[:-1])
    for rows, given, width in [(3, routing, 8), (4, routing, 4), (4, fewer, 8)]:
        with pytest.raises(ValueError, match="cannot take"):
            kernels.expert_linear(torch.randn(rows, 16), weight, given, None, torch.empty(4, width))
