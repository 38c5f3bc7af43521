import pytest
import torch

from seriatim.kernels.interface import Kernels
from seriatim.kernels.matrices import Encoding, Linear, Quantized, int4_scales
from seriatim.kernels.reference.weights import widen
from seriatim.kernels.triton import tiles
from seriatim.kernels.triton.tile_set import Matmul, TileSet
from tests.support import interpreter
from tests.support.bits import Guarded, assert_close, assert_same_bits, poisoned, strided
from tests.support.quantized import random_matrix


def run(kernels, x, weight, bias=None, tile=None, dtype=torch.float32):
    with Guarded(len(x), weight.shape[0], dtype=dtype) as out:
        kernels.linear(
            x if tile and tile.persistent else strided(x), kernels.pack_linear(weight, bias), out, tile
        )
    return out


@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(1, 1, 1), (5, 33, 7), (50, 77, 130), (130, 300, 256)]
)
@pytest.mark.parametrize("biased", [False, True])
def test_agrees_with_the_reference(kernels, reference, dtype, rows, columns, depth, biased):
    x = torch.randn(rows, depth).to(dtype)
    weight = torch.randn(columns, depth).to(dtype)
    bias = torch.randn(columns).to(dtype) if biased else None
    expected = poisoned(rows, columns)
    reference.linear(x.float(), reference.pack_linear(weight, bias), expected)
    exact = run(kernels, x, weight, bias)
    torch.testing.assert_close(exact, expected, atol=2e-4, rtol=1e-5)
    assert_same_bits(run(kernels, x, weight, bias, dtype=dtype), exact.to(dtype))


@pytest.mark.parametrize("tile", tiles.TILES["linear"], ids=str)
def test_every_tile_gives_each_output_the_same_bits(tile):
    """Ten tiles down makes a second, short band."""
    kernels = interpreter.kernels(torch.bfloat16)
    rows = 9 * tile.rows + 3
    x = torch.randn(rows, 328).bfloat16()
    weight = torch.randn(tile.columns + 5, 328).bfloat16()
    whole = run(kernels, x, weight, tile=tile)
    bias = torch.zeros(len(weight))
    assert_close(whole, x.float() @ weight.float().T, torch.bfloat16)
    assert_same_bits(run(kernels, x[-2:], weight[3:9], bias[3:9]), whole[-2:, 3:9])


@pytest.mark.parametrize("kind", [8, 48, 128, 224, "mxfp4"])
def test_four_bits_give_the_bits_of_their_widened_weights(kernels, reference, dtype, kind):
    x = torch.randn(19, 224).to(dtype)
    weight = random_matrix(kind, 37, 224)
    bias = torch.randn(37)
    expected = run(kernels, x, widen(reference.pack_linear(weight)).to(dtype), bias)
    assert_same_bits(run(kernels, x, weight, bias), expected)
    assert_same_bits(run(kernels, x[-1:], weight[3:9], bias[3:9]), expected[-1:, 3:9])


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["mxfp4", "int4"])
def test_every_code_and_scale_widens_in_pairs_to_the_bits_of_float32(reference, kind, half):
    """One-hot rows read each weight back. Every code is in every quarter, and in both halves of a pair."""
    kernels = interpreter.kernels(half)
    codes = (torch.arange(128) + torch.arange(128) // 16) % 16
    words = (codes.view(-1, 8) << 4 * torch.arange(8)).sum(1).int()
    if kind == "mxfp4":
        # Scale 0 is taken for zero, and larger ones overflow the dtype, which a sum with zeros would spread.
        scales = torch.arange(1, 253 if half == torch.bfloat16 else 141).byte()
        scales = torch.stack([scales.roll(quarter) for quarter in range(4)], 1)
    else:
        drawn = torch.randint(-(2**15), 2**15, (16 * 24, 4), dtype=torch.int16).view(half)
        finite = drawn.where(drawn.abs() < torch.finfo(half).max / 16, torch.finfo(half).tiny / 8)
        scales = int4_scales(finite, (torch.arange(len(drawn)) % 16).int()[:, None])
    weight = Quantized(Encoding(kind), words.expand(len(scales), -1), scales, 32)
    assert kernels.pack_linear(weight).widens_in_pairs == (kind == "int4" or half == torch.bfloat16)
    expected = widen(reference.pack_linear(weight)).to(half).float().T + 0.0
    assert_same_bits(run(kernels, torch.eye(128).to(half), weight), expected)


@pytest.mark.parametrize("kind", ["float", "mxfp4", -16])
def test_a_fused_swiglu_has_the_bits_of_the_two_kernels(kernels, dtype, kind):
    weight = random_matrix(dtype if kind == "float" else kind, 2 * 41, 96)
    bias = torch.randn(2 * 41)
    x = 3 * torch.randn(35, 96).to(dtype)
    expected = poisoned(35, 41, dtype=dtype)
    Kernels.gated_linear(kernels, x, kernels.pack_linear(weight, bias), expected)
    allowed = kernels.tiles.allowed("linear" if kind == "float" else "four-bit")
    for tile in {allowed[0], allowed[-1]}:
        with Guarded(35, 41, dtype=dtype) as out:
            kernels.gated_linear(x, kernels.pack_gate_up(weight, bias), out, tile)
        assert_same_bits(out, expected)


@pytest.mark.parametrize("shared_kib", [99, 163, 227])
def test_few_rows_are_spread_over_the_whole_gpu_and_many_get_wide_tiles(shared_kib):
    tile_set = TileSet(tiles.Chip(90, 132, shared_kib << 10), 2)
    assert 4096 // tile_set.choose(Matmul("linear", "float", 16, 4096, 4096)).columns >= 128
    assert tile_set.choose(Matmul("linear", "float", 8192, 4096, 4096)).columns >= 128


def test_the_persistent_kernel_is_taken_only_where_tma_can_read_the_operands():
    tall = Matmul("linear", "float", 8192, 4096, 4096)
    hopper, ampere = (TileSet(tiles.Chip(capability, 132, 227 << 10), 2) for capability in (90, 80))
    assert hopper.choose(tall).persistent
    assert not any(tile.persistent for tile in ampere.candidates(tall))
    kernels = interpreter.kernels(torch.bfloat16)
    weight = torch.randn(300, 64).bfloat16()
    x = torch.randn(257, 64).bfloat16()
    kernels.linear(x, kernels.pack_linear(weight), expected := poisoned(257, 300))
    assert_same_bits(run(kernels, x, weight), expected)  # Its rows are 134 bytes apart.


def test_embedding_gives_a_shards_rows_and_zeros_for_the_rest(kernels, dtype):
    table = torch.randn(45, 2100).to(dtype)
    tokens = torch.tensor([-1, 9, 10, 30, 54, 55]).int()
    with Guarded(6, 2100) as out:
        kernels.embed(tokens, kernels.pack_linear(table), 10, out)
    zeros = torch.zeros(1, 2100)
    assert_same_bits(out, torch.cat([zeros, zeros, table[[0, 20, 44]].float(), zeros]))


def test_offsets_past_32_bits():
    """Only the pages that are touched take memory."""
    kernels = interpreter.kernels(torch.float16)
    rows = (1 << 27) + 9
    width = 16
    table = torch.empty(rows, width, dtype=torch.float16)
    table[-1] = torch.arange(width)
    out = poisoned(1, width)
    kernels.embed(torch.tensor([rows - 1]).int(), Linear(table, None, rows, width), 0, out)
    assert out.tolist() == [list(range(width))]

    x = table.as_strided((17, width), (1 << 27, 1)).fill_(2)
    out = poisoned(17, 1)
    kernels.linear(x, kernels.pack_linear(torch.ones(1, width).half()), out, tiles.LinearTile(16, 16, 2, 3))
    assert out.tolist() == [[32]] * 17


def test_shapes_and_strides_that_would_be_misread_are_refused(kernels):
    weight = kernels.pack_linear(torch.randn(8, 4))
    with pytest.raises(ValueError, match="cannot take"):
        kernels.linear(torch.randn(2, 5), weight, torch.empty(2, 8))
    with pytest.raises(ValueError, match="contiguous"):
        kernels.linear(torch.randn(2, 8)[:, ::2], weight, torch.empty(2, 8))


def test_the_interpreter_sees_a_read_past_an_argument(kernels):
    with pytest.raises(Exception, match="outside its arguments"):
        kernels.embed(torch.tensor([5]).int(), Linear(torch.zeros(64, 4)[:3], None, 9, 4), 0, poisoned(1, 4))
