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
    x, weight = torch.randn(rows, depth), torch.randn(columns, depth).to(dtype)
    bias = torch.randn(columns).to(dtype) if biased else None
    expected = run(reference, x, weight, bias)
    torch.testing.assert_close(run(kernels, x, weight, bias), expected, atol=2e-4, rtol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(backend, kernels, dtype):
    x, weight = torch.randn(150, 200), torch.randn(90, 200).to(dtype)
    whole = run(kernels, x, weight)
    for threads in (1, 2):
        for rows in [*range(1, 14), 47, 48, 49, 97]:
            assert_same_bits(run(backend(threads), x[3 : 3 + rows], weight), whole[3 : 3 + rows])


def test_a_column_has_the_same_bits_in_any_shard(kernels, dtype):
    x, weight, bias = torch.randn(9, 200), torch.randn(90, 200).to(dtype), torch.randn(90)
    whole = run(kernels, x, weight, bias)
    for part in (slice(0, 1), slice(7, 40), slice(45, 90)):
        assert_same_bits(run(kernels, x, weight[part], bias[part]), whole[:, part])


def test_embedding_gives_a_shards_rows_and_zeros_for_the_rest(kernels, reference, dtype):
    table, tokens = torch.randn(45, 20).to(dtype), torch.arange(60, dtype=torch.int32)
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
