import pytest
import torch

from seriatim.kernels.interface import HeadNorm, Rope
from tests.support.batches import batch_of
from tests.support.bits import assert_same_bits, poisoned
from tests.support.rope import check_rope_rows

LENGTHS = (300, 1, 131)


class Problem:
    def __init__(self, heads, kv_heads, head_dim, normed=False, window=None):
        self.window = window
        self.sinks = 3 * torch.randn(heads) if window else None
        self.heads = heads
        self.kv_heads = kv_heads
        self.head_dim = head_dim
        self.qkv = [torch.randn(length, (heads + 2 * kv_heads) * head_dim) for length in LENGTHS]
        angles = 7 * torch.rand(max(LENGTHS), head_dim // 2)
        self.rope = Rope(angles.cos(), angles.sin())
        self.norm = HeadNorm(torch.rand(head_dim) + 0.5, torch.rand(head_dim) + 0.5, 1e-6) if normed else None

    def run(self, kernels, dtype, chunk, block_size):
        """All the sequences together, `chunk` tokens of each at a time, in scattered blocks full of NaN."""
        per_sequence = -(-max(LENGTHS) // block_size)
        tables = torch.randperm(len(LENGTHS) * per_sequence).int().view(len(LENGTHS), -1)
        cache = kernels.new_cache(tables.numel() + 1, block_size, self.kv_heads, self.head_dim, dtype)
        cache.keys.fill_(float("nan"))
        cache.values.fill_(float("nan"))
        outputs = [[] for _ in LENGTHS]
        for start in range(0, max(LENGTHS), chunk):
            parts = [qkv[start : start + chunk] for qkv in self.qkv]
            counts = [len(part) for part in parts]
            seq_indices = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(counts))
            positions = torch.cat([torch.arange(start, start + count) for count in counts])
            batch = batch_of(seq_indices, positions, counts, tables)
            queries, out = poisoned(2, sum(counts), self.heads * self.head_dim)
            if self.window:  # Blocks that the window has left may hold anything.
                tables[:, : max(0, start - self.window + 1) // block_size] = tables.numel()
            kernels.rope_and_cache(torch.cat(parts), self.norm, self.rope, batch, cache, queries)
            kernels.attention(queries, cache, batch, self.head_dim**-0.5, out, self.window, self.sinks)
            for output, rows in zip(outputs, out.split(counts), strict=True):
                output.append(rows)
        return torch.cat([rows for output in outputs for rows in output])


SHAPES = [(9, 3, 64, False), (2, 2, 12, True), (7, 1, 80, False), (8, 1, 128, True), (100, 1, 2, False)]
SHAPES += [(16, 2, 64, False, 128), (2, 2, 12, False, 1), (3, 1, 16, False, 3), (2, 1, 16, False, 150)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_agrees_with_the_reference(kernels, reference, dtype, shape):
    problem = Problem(*shape)
    # With a head norm, a key's last float32 bit can differ and so round the other way in a 16-bit cache.
    tolerance = 1e-2 if problem.norm and dtype != torch.float32 else 2e-5
    expected = problem.run(reference, dtype, 300, 16)
    torch.testing.assert_close(problem.run(kernels, dtype, 300, 16), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_prefill_equals_decode_at_every_position(backend, kernels, dtype, shape):
    problem = Problem(*shape)
    whole = problem.run(kernels, dtype, 300, 16)
    for threads, chunk, block_size in [(2, 1, 16), (1, 1, 5), (2, 7, 1), (1, 127, 48), (2, 129, 256)]:
        assert_same_bits(problem.run(backend(threads), dtype, chunk, block_size), whole)


def test_a_later_token_that_overflows_does_not_reach_an_earlier_one(kernels):
    problem = Problem(9, 3, 64)
    before = problem.run(kernels, torch.float16, 300, 16)
    problem.qkv[0][141] = 1e9
    after = problem.run(kernels, torch.float16, 300, 16)
    assert after[141].isnan().any()
    assert_same_bits(after[:141], before[:141])


def test_a_token_that_overflows_does_not_reach_past_its_window(kernels):
    problem = Problem(2, 2, 16, window=20)
    before = problem.run(kernels, torch.float16, 300, 16)
    problem.qkv[0][141] = 1e9
    after = problem.run(kernels, torch.float16, 300, 16)
    assert after[141:161].isnan().any(1).all()
    assert_same_bits(after[161:], before[161:])


def test_a_rope_may_give_each_token_a_row_other_than_its_position(kernels, reference):
    check_rope_rows(kernels, reference)
