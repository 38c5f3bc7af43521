"""A check of `Rope.rows`, for any back end."""

import torch

from seriatim.kernels.interface import Rope
from tests.support.batches import batch_of
from tests.support.bits import assert_same_bits


def check_rope_rows(kernels, reference):
    """Rows into a table do what the table would, put in that order. Keys still go to their own positions."""
    count = 20
    qkv = torch.randn(20, 4 * 16)
    angles = 7 * torch.rand(30, 8)
    rows = torch.randint(30, (count,)).int()
    positions = torch.arange(count).int()
    batch = batch_of(0 * positions, positions, [count], torch.tensor([[1, 0]]).int())

    def attend(kernels, rope):
        cache = kernels.new_cache(2, 16, 1, 16, torch.float32)
        queries, out = torch.empty(2, count, 32)
        kernels.rope_and_cache(qkv.clone(), None, rope, batch, cache, queries)
        kernels.attention(queries, cache, batch, 0.25, out)
        return out

    cos = angles.cos()
    sin = angles.sin()
    ours = attend(kernels, Rope(cos, sin, rows))
    assert_same_bits(ours, attend(kernels, Rope(cos[rows], sin[rows])))
    torch.testing.assert_close(ours, attend(reference, Rope(cos, sin, rows)))
