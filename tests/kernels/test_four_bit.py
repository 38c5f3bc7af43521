import pytest
import torch

from seriatim.kernels.matrices import Encoding, Quantized, int4_scales
from seriatim.kernels.reference.weights import widen
from tests.support.bits import assert_same_bits, poisoned
from tests.support.quantized import random_matrix

KINDS = [8, 32, 48, 128, 416, "mxfp4"]


def run(kernels, x, weight, bias=None):
    guarded = poisoned(len(x) * weight.shape[0] + 64)
    kernels.linear(x, kernels.pack_linear(weight, bias), out := guarded[:-64].view(len(x), -1))
    assert guarded[-64:].isnan().all(), "it wrote past its output"
    return out


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_bits_of_its_widened_weights_in_any_batch_and_shard(backend, kernels, reference, kind):
    x = torch.randn(101, 416)
    weight = random_matrix(kind, 77, 416)
    bias = torch.randn(77)
    expected = run(kernels, x, widen(reference.pack_linear(weight)), bias)
    for threads, rows in [(2, 1), (1, 1), (2, 2), (1, 3), (2, 7), (2, 49), (2, 101)]:
        assert_same_bits(run(backend(threads), x[-rows:], weight, bias), expected[-rows:])
    assert_same_bits(run(kernels, x, weight[5:40], bias[5:40]), expected[:, 5:40])


@pytest.mark.parametrize("kind", [48, 128, "mxfp4"])
def test_a_deep_layer_gives_the_bits_of_its_widened_weights(kernels, reference, kind):
    x = torch.randn(13, 4320)
    weight = random_matrix(kind, 40, 4320)
    expected = run(kernels, x, widen(reference.pack_linear(weight)))
    for rows in (1, 2, 13):
        assert_same_bits(run(kernels, x[:rows], weight), expected[:rows])


def test_shuffled_inputs_agree_with_the_reference(kernels, reference):
    x = torch.randn(9, 200)
    weight = random_matrix(-32, 40, 200)
    torch.testing.assert_close(whole := run(kernels, x, weight), run(reference, x, weight), atol=1e-5, rtol=0)
    assert_same_bits(run(kernels, x[4:5], weight), whole[4:5])


def test_every_code_has_its_published_value(kernels, reference):
    words = torch.tensor([[0x76543210, 0xFEDCBA98] * 2]).int()
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6] * 2)
    for each in (kernels, reference):
        for exponent in (20, 127, 130, 240):
            weight = Quantized(Encoding.MXFP4, words, torch.tensor([[exponent]], dtype=torch.uint8), 32)
            assert torch.equal(run(each, torch.eye(32), weight)[:, 0], e2m1 * 2.0 ** (exponent - 127))
        for scale in (65504, 6e-8, -0.3337):
            scales = torch.tensor([[scale, scale]]).half()
            zeros = torch.tensor([[15, 0]]).int()
            expected = (
                torch.arange(-15, 17).where(torch.arange(32) < 16, torch.arange(-16, 16))
                * scales[0, 0].float()
            )
            assert torch.equal(
                run(
                    each, torch.eye(32), Quantized(Encoding.GPTQ_INT4, words, int4_scales(scales, zeros), 16)
                )[:, 0],
                expected,
            )


@pytest.mark.parametrize(("kind", "bits"), [(128, 4.25), ("mxfp4", 4.25), (32, 5)])
def test_weights_stay_packed(kernels, kind, bits):
    packed = kernels.pack_linear(random_matrix(kind, 64, 256))
    assert sum(tensor.nbytes for tensor in packed.tensors.values()) == 64 * 256 * bits / 8
