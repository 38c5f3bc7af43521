import torch

_MARGIN = 3


def assert_same_bits(a, b):
    """`==` would hide a signed zero, and fail on a NaN without saying so."""
    assert not a.isnan().any()
    assert a.dtype == b.dtype
    assert torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def assert_close(ours, expected, dtype):
    """Within one rounding to `dtype`."""
    torch.testing.assert_close(ours.float(), expected, atol=1e-4, rtol=max(1e-5, torch.finfo(dtype).eps))


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, float("nan"), dtype=dtype)


def strided(matrix):
    """The same values, in rows with poison between them."""
    poison = float("nan") if matrix.is_floating_point() else -(2**30)
    wide = torch.full((len(matrix), matrix.shape[1] + _MARGIN), poison, dtype=matrix.dtype)
    return wide[:, :-_MARGIN].copy_(matrix)


class Guarded:
    """A poisoned output with strided rows. Nothing round it may be written."""

    def __init__(self, rows, columns, dtype=torch.float32):
        self._frame = poisoned(rows + 2 * _MARGIN, columns + 2 * _MARGIN, dtype=dtype)

    def __enter__(self):
        return self._frame[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]

    def __exit__(self, *error):
        frame = self._frame.clone()
        frame[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN] = float("nan")
        assert frame.isnan().all(), "it wrote outside its output"
