import pytest
import torch

from tests.support.bits import Guarded, assert_close, assert_same_bits, poisoned, strided


def norm(kernels, residual, delta, weight):
    with Guarded(*residual.shape) as kept, Guarded(*residual.shape, dtype=kernels.activation_dtype) as out:
        kernels.add_rms_norm(
            kept.copy_(residual), None if delta is None else strided(delta), weight, 1e-5, out
        )
    return kept, out


@pytest.mark.parametrize(("rows", "width"), [(3, 1), (40, 72), (9, 577), (2, 2880)])
def test_norm_agrees_with_the_reference_and_ignores_the_batch(kernels, reference, dtype, rows, width):
    residual = torch.randn(rows, width)
    delta = torch.randn(rows, width).to(dtype)
    weight = torch.randn(width)
    for added in (None, delta):
        ours, expected = (norm(each, residual, added, weight) for each in (kernels, reference))
        assert_same_bits(ours[0], expected[0])
        assert_close(ours[1], expected[1], dtype)
    assert_same_bits(norm(kernels, residual[-1:], delta[-1:], weight)[1], ours[1][-1:])


@pytest.mark.parametrize(("rows", "width"), [(45, 89), (2, 2051)])
def test_activation_agrees_with_the_reference_out_to_the_extremes(kernels, reference, dtype, rows, width):
    gate = torch.cat([torch.linspace(-100, 100, rows * width - 2), torch.tensor([-6e4, 6e4])]).view(
        rows, width
    )
    gate_up = torch.cat([gate, torch.rand(rows, width)], dim=1).to(dtype)
    expected = poisoned(rows, width)
    reference.silu_and_mul(gate_up.float(), expected)
    with Guarded(rows, width, dtype=dtype) as out:
        kernels.silu_and_mul(strided(gate_up), out)
    assert_close(out, expected, dtype)
