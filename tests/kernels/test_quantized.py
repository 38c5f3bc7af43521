"""FP8, Int8, Int4 and NVFP4 on the CPU. test_four_bit.py has GPTQ Int4 and MXFP4."""

import pytest
import torch

from seriatim.kernels.interface import Kernels, SwiGLU
from seriatim.kernels.matrices import Encoding, Quantized
from seriatim.kernels.reference.weights import pack, widen
from tests.support.bits import assert_same_bits, poisoned
from tests.support.experts import CLAMPED, Layer
from tests.support.quantized import random_matrix

KINDS = ["fp8/128", "int8/0", "asymmetric int8/32", "int4/128", "nvfp4/16"]
SHAPES = [
    *((kind, depth) for kind in KINDS for depth in (512, 4336)),
    *(("fp8/0", depth) for depth in (1, 100, 576)),
    *[("int8/-64", 200), ("asymmetric int8/8", 44), ("int4/8", 40), ("int4/48", 416), ("int4/-32", 2080)],
]


def run(kernels, x, weight, bias=None):
    guarded = poisoned(len(x) * weight.shape[0] + 64)
    kernels.linear(x, kernels.pack_linear(weight, bias), out := guarded[:-64].view(len(x), -1))
    assert guarded[-64:].isnan().all(), "it wrote past its output"
    return out


@pytest.mark.parametrize(("kind", "depth"), SHAPES)
def test_it_is_close_to_float64_and_has_the_same_bits_in_any_batch_and_shard(backend, kernels, kind, depth):
    x = torch.randn(101, depth)
    weight = random_matrix(kind, 77, depth)
    bias = torch.randn(77)
    whole = run(kernels, x, weight, bias)
    exact = x.double() @ widen(pack(weight)).double().T + bias
    assert (whole - exact).abs().max() < 2e-6 * exact.abs().max()
    for threads, rows in [(2, 1), (1, 1), (2, 2), (1, 3), (2, 8), (1, 9), (2, 16), (2, 49)]:
        assert_same_bits(run(backend(threads), x[-rows:], weight, bias), whole[-rows:])
    assert_same_bits(run(kernels, x, weight[5:40], bias[5:40]), whole[:, 5:40])


@pytest.mark.parametrize("kind", KINDS)
def test_one_hot_rows_read_back_every_weight_exactly(kernels, kind):
    weight = random_matrix(kind, 64, 256)
    expected = widen(pack(weight)).T
    assert torch.equal(run(kernels, torch.eye(256), weight), expected)
    assert torch.equal(torch.cat([run(kernels, row, weight) for row in torch.eye(256).split(1)]), expected)


def test_the_reference_gives_each_code_its_published_value():
    def values(encoding, codes, scale, row_scales=None):
        return widen(pack(Quantized(encoding, codes, scale, 16, None, row_scales)))[0].tolist()

    codes = torch.tensor([[0x00, 0x01, 0x07, 0x08, 0x38, 0x7E, 0x81, 0xFE]]).byte()
    e4m3 = [0, 2**-9, 7 * 2**-9, 2**-6, 1, 448, -(2**-9), -448]
    assert values(Encoding.FP8, codes, torch.tensor([[3.0]])) == [3 * each for each in e4m3]
    assert values(Encoding.INT8, codes, torch.tensor([[0.5]])) == [0, 0.5, 3.5, 4, 28, 63, -63.5, -1]
    words = torch.tensor([[0x76543210, 0xFEDCBA98]]).int()
    e2m1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
    found = values(Encoding.NVFP4, words, torch.tensor([[0x3C]]).byte(), torch.tensor([5.0]))
    assert found == [1.5 * 5 * each for each in e2m1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1e-42, 1e-30, 1e4, 1e20])
def test_inputs_of_any_size_have_the_same_bits_alone_and_beside_any_neighbour(kernels, kind, size):
    """A few rows' inputs may be raised by 2^112, which the large ones cannot be."""
    x = torch.randn(12, 256)
    x[1] *= size
    x[2, 7] = 65535.996
    x[3, 7] = -65536
    x[4, 7] = torch.nan
    weight = random_matrix(kind, 40, 256)
    whole = run(kernels, x, weight)
    assert whole.isfinite().all(1).tolist() == [row != 4 for row in range(12)]
    for rows in (slice(0, 2), slice(1, 2), slice(2, 3), slice(3, 4)):
        assert_same_bits(run(kernels, x[rows], weight), whole[rows])
    assert_same_bits(run(kernels, x[4:6], weight)[1:], whole[5:6])


def test_a_thread_that_takes_subnormals_for_zero_gives_the_same_bits(backend):
    kernels = backend(1)
    x = torch.randn(1, 256)
    weights = [random_matrix(kind, 40, 256) for kind in KINDS]
    expected = [run(kernels, x, weight) for weight in weights]
    torch.set_flush_denormal(True)
    try:
        found = [run(kernels, x, weight) for weight in weights]
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(torch.cat(found), torch.cat(expected))


@pytest.mark.parametrize("kind", KINDS)
def test_a_fused_swiglu_has_the_bits_of_the_two_kernels(kernels, kind):
    weight = random_matrix(kind, 2 * 41, 96)
    bias = torch.randn(2 * 41)
    x = torch.randn(5, 96)
    Kernels.gated_linear(kernels, x, kernels.pack_linear(weight, bias), expected := poisoned(5, 41))
    kernels.gated_linear(x, kernels.pack_gate_up(weight, bias), found := poisoned(5, 41))
    assert_same_bits(found, expected)


@pytest.mark.parametrize("kind", [*KINDS, "int8/-16"])
def test_experts_agree_with_the_reference_and_a_token_has_the_same_bits_alone(kernels, reference, kind):
    layer = Layer(kind, 110, count=6, gate=CLAMPED if "8" in kind else SwiGLU())
    expected = layer.run(reference)
    torch.testing.assert_close(
        whole := layer.run(kernels), expected, atol=2e-5 * expected.abs().max(), rtol=0
    )
    for tokens in (slice(33, 34), slice(3, 5)):
        assert_same_bits(layer.run(kernels, tokens), whole[tokens])


def test_experts_whose_codes_mean_different_things_are_not_stacked(kernels):
    with pytest.raises(ValueError, match="not all stored in the same way"):
        kernels.pack_experts([(random_matrix(kind, 32, 64), None) for kind in ("fp8/0", "int8/0")], 2)


@pytest.mark.parametrize(("kind", "bits"), [*zip(KINDS, [8.25, 8.125, 9, 4.25, 4.625], strict=True)])
def test_weights_stay_packed(kernels, kind, bits):
    packed = kernels.pack_linear(random_matrix(kind, 64, 256))
    assert sum(tensor.nbytes for tensor in packed.tensors.values()) == 64 * 256 * bits / 8
