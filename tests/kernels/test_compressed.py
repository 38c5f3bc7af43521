"""bfloat16 weights in 12 bits, and the products that round their inputs."""

import pytest
import torch

from seriatim.kernels.cpu import choice
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.cpu.features import matrix_instructions

ROUNDING = matrix_instructions() or "emulated"


def bits(tensor):
    return tensor.view(torch.int32)


@pytest.mark.parametrize("instructions", [None, ROUNDING])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_every_bit_pattern_comes_back(instructions, is_shuffled):
    """In order every unit is compressed, and shuffled none is."""
    patterns = torch.randperm(1 << 16) if is_shuffled else torch.arange(1 << 16)
    weight = patterns.to(torch.uint16).view(torch.bfloat16).view(1024, 64).T.contiguous()
    kernels = CpuKernels(2, instructions)
    packed = kernels.pack_linear(weight)
    kernels.embed(torch.arange(64, dtype=torch.int32), packed, 0, out := torch.empty(64, 1024))
    assert torch.equal(bits(out) >> 16, weight.view(torch.int16).int())
    assert len(packed.escapes) == packed.headers.numel() * is_shuffled


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 100])
@pytest.mark.parametrize("depth", [30, 64, 2052])
def test_a_product_has_the_bits_of_the_same_weights_in_float32(kernels, rows, depth):
    weight = (torch.randn(70, depth) * (torch.rand(70, depth) > 0.002)).bfloat16()
    x = torch.randn(rows, depth)
    ours, plain = torch.empty(2, rows, 70)
    kernels.linear(x, kernels.pack_linear(weight), ours)
    kernels.linear(x, kernels.pack_linear(weight.float()), plain)
    assert torch.equal(bits(ours), bits(plain))


def test_ordinary_weights_take_under_four_fifths_of_their_bytes(kernels):
    weight = torch.randn(256, 1024).bfloat16()
    assert sum(each.nbytes for each in kernels.pack_linear(weight).tensors.values()) < 0.78 * weight.nbytes


def test_inputs_are_rounded_to_the_nearest_even():
    kernels, _ = choice.choose_kernels(1, True) if ROUNDING != "emulated" else (CpuKernels(1, ROUNDING), None)
    x = torch.randn(3, 50)
    x[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])
    kernels.linear(x, kernels.pack_linear(torch.eye(50).bfloat16()), out := torch.empty(3, 50))
    assert torch.equal(out, x.bfloat16().float() if "instructions" in kernels.identity() else x)


def test_instructions_that_fail_their_check_are_not_used(monkeypatch):
    monkeypatch.setattr(choice, "matrix_instructions", lambda: ROUNDING)
    kernels, warning = choice.choose_kernels(2, True)
    assert (kernels.identity().get("instructions"), warning) == (ROUNDING, None)
    assert "instructions" not in choice.choose_kernels(2, False)[0].identity()
    monkeypatch.setattr(CpuKernels, "linear", lambda self, x, weight, out: out.fill_(1))
    kernels, warning = choice.choose_kernels(2, True)
    assert "instructions" not in kernels.identity() and "a product was wrong" in warning
