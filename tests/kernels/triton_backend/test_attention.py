import pytest
import torch

from seriatim.kernels.interface import HeadNorm, Rope
from seriatim.kernels.triton import backend
from tests.support import interpreter
from tests.support.batches import batch_of
from tests.support.bits import Guarded, assert_same_bits, strided
from tests.support.rope import check_rope_rows


class Problem:
    def __init__(self, lengths, heads, kv_heads, head_dim, dtype, normed=False, window=None):
        torch.manual_seed(0)
        self.window = window
        self.sinks = 3 * torch.randn(heads) if window else None
        self.lengths = lengths
        self.heads = heads
        self.kv_heads = kv_heads
        self.head_dim = head_dim
        self.dtype = dtype
        self.qkv = [torch.randn(length, (heads + 2 * kv_heads) * head_dim).to(dtype) for length in lengths]
        angles = 7 * torch.rand(max(lengths), head_dim // 2)
        self.rope = Rope(angles.cos(), angles.sin())
        self.norm = HeadNorm(torch.rand(head_dim) + 0.5, torch.rand(head_dim) + 0.5, 1e-6) if normed else None

    def start(self, kernels, block_size=16, first_block=0):
        """Scattered blocks, full of NaN."""
        self.kernels = kernels
        count = len(self.lengths) * -(-max(self.lengths) // block_size)
        self.tables = strided(first_block + torch.randperm(count).int().view(len(self.lengths), -1))
        self.cache = kernels.new_cache(
            first_block + count, block_size, self.kv_heads, self.head_dim, self.dtype
        )
        self.cache.keys[first_block:] = torch.nan
        self.cache.values[first_block:] = torch.nan
        return self

    def step(self, *spans, spare=0):
        """Each span is a sequence's index, a start and a stop.

        Returns their outputs. `spare` pads as a graph does.
        """
        counts = [stop - start for _, start, stop in spans]
        dtype = self.kernels.activation_dtype
        padded = [*spans, *[(0, 0, 1)] * spare]
        seq_indices = [seq_index for seq_index, start, stop in padded for _ in range(start, stop)]
        positions = [at for _, start, stop in padded for at in range(start, stop)]
        batch = batch_of(seq_indices, positions, counts, self.tables, spare)
        qkv = strided(
            torch.cat([self.qkv[seq_index][start:stop] for seq_index, start, stop in padded]).to(dtype)
        )
        shape = (len(seq_indices), self.heads * self.head_dim)
        with Guarded(*shape, dtype=dtype) as queries, Guarded(*shape, dtype=dtype) as out:
            self.kernels.rope_and_cache(qkv, self.norm, self.rope, batch, self.cache, queries)
            self.kernels.attention(
                queries, self.cache, batch, self.head_dim**-0.5, out, self.window, self.sinks
            )
        assert out[sum(counts) :].isnan().all(), "it wrote a row of padding"
        return out[: sum(counts)].split(counts)

    def slots(self):
        at = torch.arange(self.lengths[0])
        size = self.cache.block_size
        return self.tables[0, at // size] * size + at % size

    def whole(self):
        return self.step(*((seq_index, 0, length) for seq_index, length in enumerate(self.lengths)))


@pytest.mark.parametrize(
    ("lengths", "shape", "dtype", "normed"),
    [
        ((1, 70, 1, 23), (9, 3, 64), torch.bfloat16, False),
        ((1, 67, 5), (2, 2, 12), torch.float32, True),
        ((1, 40), (7, 1, 80), torch.float16, False),
        ((1, 33), (8, 1, 128), torch.bfloat16, True),
        ((1, 9), (20, 1, 2), torch.float32, False),
        ((1, 3), (66, 1, 256), torch.bfloat16, False),  # More heads than one program rotates.
    ],
    ids=str,
)
def test_agrees_with_the_reference_in_prefill_and_decode(reference, lengths, shape, dtype, normed):
    problem = Problem(lengths, *shape, dtype, normed)
    expected = problem.start(reference).whole()
    ours = problem.start(interpreter.kernels(dtype), 5).whole()
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    torch.testing.assert_close(torch.cat(ours).float(), torch.cat(expected), atol=tolerance, rtol=0)
    decoded = problem.step(*((seq_index, length - 1, length) for seq_index, length in enumerate(lengths)))
    assert_same_bits(torch.cat(decoded), torch.stack([rows[-1] for rows in ours]))


@pytest.mark.parametrize("window", [None, 5, 128, 600])
def test_prefill_equals_decode_across_tiles_and_splits(reference, monkeypatch, window):
    """In float32, where no rounding of the output could hide a difference. Five splits share four lanes."""
    problem = Problem((2100,), 1, 1, 16, torch.float32, window=window)
    kernels = interpreter.kernels(torch.float32)
    (expected,) = problem.start(reference).whole()
    keys, values = (part[problem.slots()] for part in (problem.cache.keys, problem.cache.values))
    problem.start(kernels, block_size=48)
    blocks = problem.slots() // 48
    offsets = problem.slots() % 48  # Interpreting 2,100 tokens would be slow.
    problem.cache.keys[blocks, :, offsets] = keys
    problem.cache.values[blocks, :, offsets] = values

    starts = [0, 50, 495, 1010, 2040, 2080]
    chunks = problem.step(*((0, start, start + 20) for start in starts))
    for start, chunk in zip(starts, chunks, strict=True):
        torch.testing.assert_close(chunk, expected[start : start + 20], atol=2e-5, rtol=0)
    prefilled = {
        start + i: row for start, chunk in zip(starts, chunks, strict=True) for i, row in enumerate(chunk)
    }

    monkeypatch.setattr(backend, "SPLIT_SCRATCH_BYTES", 4 * 5 * 16 * 4)  # Four tokens to a round.
    positions = [0, 63, 64, 510, 511, 512, 1023, 1024, 2047, 2048, 2099]
    *decoded, chunk = problem.step(*((0, at, at + 1) for at in positions), (0, 503, 514))
    assert_same_bits(torch.cat(decoded), torch.stack([prefilled[at] for at in positions]))
    assert_same_bits(chunk, torch.stack([prefilled[at] for at in range(503, 514)]))


def test_blocks_that_the_window_has_left_are_never_read(reference):
    problem = Problem((90,), 6, 2, 16, torch.float32, window=20)
    kernels = interpreter.kernels(torch.float32)
    (expected,) = problem.start(reference).whole()
    (whole,) = problem.start(kernels, block_size=1).whole()
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=0)
    problem.tables[0, :51] = 1 << 20
    assert_same_bits(torch.cat(problem.step((0, 70, 71), (0, 70, 90))), whole[[70, *range(70, 90)]])


def test_chunks_and_block_size_move_no_bit():
    problem = Problem((70, 3), 6, 2, 16, torch.bfloat16, True)
    kernels = interpreter.kernels(torch.bfloat16)
    whole = problem.start(kernels).whole()
    problem.start(kernels, block_size=1)
    parts = [
        problem.step((1, at, at + 1), (0, start, stop))
        for at, (start, stop) in enumerate([(0, 7), (7, 8), (8, 70)])
    ]
    assert_same_bits(torch.cat([long for _, long in parts]), whole[0])
    assert_same_bits(torch.cat([short for short, _ in parts]), whole[1])


@pytest.mark.parametrize("window", [None, 100])
def test_masks_on_edge_tiles_alone_and_each_way_to_look_up_blocks_move_no_bit(reference, window):
    problem = Problem((260,), 1, 1, 16, torch.float32, window=window)
    kernels = interpreter.kernels(torch.float32)
    (expected,) = problem.start(reference).whole()
    (whole,) = problem.start(kernels, block_size=5).whole()
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=0)
    positions = [62, 63, 64, 127, 128, 162, 163, 164, 191, 227, 259]
    for block_size in (16, 128):
        assert_same_bits(problem.start(kernels, block_size).whole()[0], whole)
        assert_same_bits(torch.cat(problem.step(*((0, at, at + 1) for at in positions))), whole[positions])


@pytest.mark.parametrize(
    "spans", [[(0, 3, 4), (1, 8, 9), (0, 20, 70)], [(0, 69, 70)], [(1, 2, 9), (0, 5, 7)]]
)
def test_a_batch_within_a_graphs_bounds_has_the_bits_of_one_that_fills_its_own(spans):
    problem = Problem((70, 9), 4, 2, 16, torch.bfloat16)
    kernels = interpreter.kernels(torch.bfloat16)
    whole = problem.start(kernels).whole()
    expected = torch.cat([whole[seq_index][start:stop] for seq_index, start, stop in spans])
    assert_same_bits(torch.cat(problem.step(*spans, spare=3)), expected)


def test_a_later_token_that_overflows_does_not_reach_an_earlier_one():
    problem = Problem((20,), 2, 1, 16, torch.float16)
    kernels = interpreter.kernels(torch.float16)
    (before,) = problem.start(kernels).whole()
    problem.qkv[0][11, -1] = torch.inf  # In the value alone.
    (after,) = problem.start(kernels).whole()
    assert after[11:].isnan().all()
    assert_same_bits(after[:11], before[:11])


def test_a_cache_past_32_bits():
    """Only the pages that are touched take memory."""
    problem = Problem((1, 20), 2, 1, 16, torch.float16)
    kernels = interpreter.kernels(torch.float16)
    near = torch.cat(problem.start(kernels).whole())
    assert_same_bits(torch.cat(problem.start(kernels, first_block=1 << 23).whole()), near)
    assert problem.cache.keys.numel() > 2**31


def test_a_rope_may_give_each_token_a_row_other_than_its_position(reference):
    check_rope_rows(interpreter.kernels(torch.float32), reference)
