import torch


def assert_same_bits(a, b):
    """`==` would hide a signed zero, and fail on a NaN without saying so."""
    assert not a.isnan().any()
    assert torch.equal(a.contiguous().view(torch.int32), b.contiguous().view(torch.int32))


def poisoned(*shape):
    return torch.full(shape, float("nan"))
