import pytest
import torch

from tests.support.bits import assert_same_bits, poisoned


def run(kernels, x, weight, bias=None):
    guarded = poisoned(len(x) * len(weight) + 64)
    out = guarded[:-64].view(len(x), len(weight))
    kernels.linear(x, kernels.pack_linear(weight, bias), out)
    assert guarded[-64:].isnan().all(), "it wrote past its output"
    return out


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 1, 1), (5, 33, 7), (50, 77, 130), (103, 64, 576)])
@pytest.mark.parametrize("biased", [False, True])
def test_agrees_with_the_reference(kernels, reference, dtype, rows, columns, depth, biased):
    x = torch.randn(rows, depth)
    weight = torch.randn(columns, depth).to(dtype)
    bias = torch.randn(columns).to(dtype) if biased else None
    expected = run(reference, x, weight, bias)
    torch.testing.assert_close(run(kernels, x, weight, bias), expected, atol=2e-4, rtol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(backend, kernels, dtype):
    x = torch.randn(150, 200)
    weight = torch.randn(90, 200).to(dtype)
    whole = run(kernels, x, weight)
    for threads in (1, 2):
        for rows in [*range(1, 14), 47, 48, 49, 97]:
            assert_same_bits(run(backend(threads), x[3 : 3 + rows], weight), whole[3 : 3 + rows])


@pytest.mark.parametrize("depth", [2048, 2049, 4200])
def test_an_output_is_one_chain_along_the_inputs_however_many_they_are(kernels, dtype, depth):
    """The factors have 8 bits, so each product is exact, and a float32 sum rounds as a fused one does."""
    x = torch.randn(50, depth).bfloat16().float()
    weight = torch.randn(40, depth).bfloat16().to(dtype)
    expected = torch.zeros(50, 40)
    for k in range(depth):
        expected += x[:, k, None] * weight[:, k].float()
    for rows in (1, 4, 13, 50):
        assert_same_bits(run(kernels, x[:rows], weight), expected[:rows])


def test_repeated_work_reads_its_buffers_anew_and_a_failed_first_run_is_not_kept(kernels):
    x = torch.randn(3, 20)
    weight = torch.randn(9, 20)
    out = poisoned(3, 9)
    calls = []
    packed = kernels.pack_linear(weight)

    def work():
        kernels.linear(x, packed, out)
        calls.append(None)
        if len(calls) == 1:
            raise MemoryError

    repeat = kernels.repeatable(work)
    with pytest.raises(MemoryError):
        repeat()
    for _ in range(3):
        x.normal_()
        repeat()
        assert_same_bits(out, run(kernels, x, weight))
    assert len(calls) == 2


def test_a_column_has_the_same_bits_in_any_shard(kernels, dtype):
    x = torch.randn(9, 200)
    weight = torch.randn(90, 200).to(dtype)
    bias = torch.randn(90)
    whole = run(kernels, x, weight, bias)
    for part in (slice(0, 1), slice(7, 40), slice(45, 90)):
        assert_same_bits(run(kernels, x, weight[part], bias[part]), whole[:, part])


def test_embedding_gives_a_shards_rows_and_zeros_for_the_rest(kernels, reference, dtype):
    table = torch.randn(45, 20).to(dtype)
    tokens = torch.arange(60, dtype=torch.int32)
    expected = torch.cat([torch.zeros(10, 20), table.float(), torch.zeros(5, 20)])
    for each in (kernels, reference):
        out = poisoned(60, 20)
        each.embed(tokens, each.pack_linear(table), 10, out)
        assert_same_bits(out, expected)


def test_shapes_and_strides_that_would_be_misread_are_refused(kernels):
    weight = kernels.pack_linear(torch.randn(8, 4))
    with pytest.raises(ValueError, match="cannot take"):
        kernels.linear(torch.randn(2, 5), weight, torch.empty(2, 8))
    with pytest.raises(ValueError, match="contiguous"):
        kernels.linear(torch.randn(2, 8)[:, ::2], weight, torch.empty(2, 8))
