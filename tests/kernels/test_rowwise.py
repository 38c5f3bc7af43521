import pytest
import torch

from tests.support.bits import assert_same_bits, poisoned


def norm(kernels, residual, delta, weight):
    residual, out = residual.clone(), poisoned(*residual.shape)
    kernels.add_rms_norm(residual, delta, weight, 1e-5, out)
    return torch.cat([residual, out], dim=1)


def activate(kernels, gate, up):
    out = poisoned(*gate.shape)
    kernels.silu_and_mul(torch.cat([gate, up], dim=1), out)
    return out


@pytest.mark.parametrize("width", [1, 15, 16, 72, 577])
def test_norm_agrees_with_the_reference_and_ignores_the_batch(kernels, reference, width):
    residual = torch.randn(40, width)
    delta = torch.randn(40, width)
    weight = torch.randn(width)
    for added in (delta, None):
        torch.testing.assert_close(
            norm(kernels, residual, added, weight), norm(reference, residual, added, weight)
        )
    alone = norm(kernels, residual[7:8], delta[7:8], weight)
    assert_same_bits(alone, norm(kernels, residual, delta, weight)[7:8])


def test_activation_agrees_with_the_reference_out_to_the_extremes(kernels, reference):
    gate = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e30, -1e4, 1e4, 1e30])]).view(45, 89)
    up = torch.randn(45, 89)
    torch.testing.assert_close(
        activate(kernels, gate, up), activate(reference, gate, up), atol=1e-30, rtol=1e-6
    )


def test_activation_is_the_same_in_a_vectors_body_and_its_tail(kernels):
    gate = 3 * torch.randn(1, 999)
    up = torch.randn(1, 999)
    assert_same_bits(
        activate(kernels, gate.view(-1, 1), up.view(-1, 1)).view(1, -1), activate(kernels, gate, up)
    )
