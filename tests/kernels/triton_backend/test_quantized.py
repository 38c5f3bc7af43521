"""FP8, Int8 and NVFP4 in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from seriatim.kernels.interface import Kernels
from seriatim.kernels.matrices import Encoding, Quantized, int8_scales
from seriatim.kernels.reference.weights import pack, widen
from seriatim.kernels.triton import tiles
from tests.support import interpreter
from tests.support.bits import Guarded, assert_same_bits, poisoned, strided
from tests.support.experts import Layer
from tests.support.quantized import random_matrix


def run(kernels, x, weight, bias=None, tile=None):
    with Guarded(len(x), weight.shape[0]) as out:
        kernels.linear(strided(x), kernels.pack_linear(weight, bias), out, tile)
    return out


def expected_of(kernels, x, weight):
    """A dense layer's sums over the rounded weights, times any scale that a whole row has."""
    row_scales = torch.ones(weight.shape[0])
    if weight.encoding is Encoding.NVFP4:
        weight, row_scales = replace(weight, row_scales=row_scales), weight.row_scales
    elif weight.group_size >= weight.shape[1] and weight.encoding in (Encoding.FP8, Encoding.INT8):
        weight, row_scales = replace(weight, scales=row_scales[:, None]), weight.scales[:, 0]
    return run(kernels, x, widen(pack(weight)).to(x.dtype)) * row_scales


@pytest.mark.parametrize(
    ("kind", "depth"),
    [("fp8/128", 150), ("fp8/0", 100), ("int8/24", 144), ("asymmetric int8/64", 132), ("nvfp4/16", 144)],
)
def test_it_gives_the_bits_of_its_widened_weights(kernels, dtype, kind, depth):
    x = torch.randn(19, depth).to(dtype)
    weight = random_matrix(kind, 37, depth)
    bias = torch.randn(37)
    expected = expected_of(kernels, x, weight) + bias
    assert_same_bits(run(kernels, x, weight, bias), expected)
    assert_same_bits(run(kernels, x[-1:], weight[3:9], bias[3:9]), expected[-1:, 3:9])


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["fp8", "int8", "asymmetric int8", "nvfp4"])
def test_every_code_widens_in_pairs_to_the_bits_of_float32(name, half):
    """One-hot rows read each weight back. Every code is at every place of a tile."""
    torch.manual_seed(0)
    kernels = interpreter.kernels(half)
    encoding = Encoding(name)
    codes = (torch.arange(128) + torch.arange(256)[:, None]).byte()
    finite = codes.where(codes % 128 != 127, 0)
    scales = (torch.randn(256, 2) * 10.0 ** torch.randint(-6, 2, (256, 2))).to(half).float()
    if encoding is Encoding.NVFP4:
        words = codes[:, :64].contiguous().view(torch.int32)
        weight = Quantized(encoding, words, finite[:, 3::16], 16, None, torch.ones(256))
    elif encoding is Encoding.ASYMMETRIC_INT8:
        weight = Quantized(encoding, codes, int8_scales(scales, codes[:, :2].flip(0)), 64)
    else:
        weight = Quantized(encoding, finite if name == "fp8" else codes, scales, 64)
    assert kernels.pack_linear(weight).widens_in_pairs == (name != "nvfp4" or half == torch.bfloat16)
    expected = widen(pack(weight)).to(half).float().T + 0.0
    assert_same_bits(run(kernels, torch.eye(128).to(half), weight), expected)


@pytest.mark.parametrize("kind", ["fp8/0", "nvfp4/16"])
def test_a_fused_swiglu_has_the_bits_of_the_two_kernels(kind):
    kernels = interpreter.kernels(torch.bfloat16)
    weight = random_matrix(kind, 2 * 21, 96)
    x = torch.randn(5, 96).bfloat16()
    expected, found = poisoned(2, 5, 21, dtype=torch.bfloat16)
    Kernels.gated_linear(kernels, x, kernels.pack_linear(weight), expected)
    kernels.gated_linear(x, kernels.pack_gate_up(weight), found)
    assert_same_bits(found, expected)


def test_every_eight_bit_tile_gives_the_same_bits():
    kernels = interpreter.kernels(torch.bfloat16)
    x = torch.randn(35, 136).bfloat16()
    weight = random_matrix("fp8/128", 70, 136)
    expected = expected_of(kernels, x, weight)
    for tile in tiles.TILES["eight-bit"]:
        assert_same_bits(run(kernels, x, weight, tile=tile), expected)


@pytest.mark.parametrize("kind", ["fp8/0", "int8/-32", "nvfp4/16"])
def test_experts_agree_with_the_reference(reference, kind):
    layer = Layer(kind, 5, count=4, k=2)
    expected = layer.run(reference)
    found = layer.run(interpreter.kernels(torch.float32))
    torch.testing.assert_close(found, expected, atol=2e-5 * expected.abs().max(), rtol=0)
