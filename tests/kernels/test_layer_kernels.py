"""The CPU and Triton forms of the kernels for adapters, recurrent layers and the later families' blocks."""

from dataclasses import replace

import pytest
import torch

from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.elementwise import ADD, GELU_GATE, MULTIPLY, SIGMOID_GATE, Elementwise, Kind
from seriatim.kernels.interface import Rope, Routing, Scoring
from seriatim.kernels.lora import Groups, Lora, LowRank
from seriatim.kernels.recurrent import NO_SLOT, DeltaWeights, RecurrentState
from tests.support import experts, interpreter
from tests.support.batches import batch_of
from tests.support.bits import Guarded, assert_close, assert_same_bits, poisoned, strided


@pytest.fixture(params=["cpu", "triton"])
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(2) if request.param == "cpu" else interpreter.kernels(torch.float32)


@pytest.mark.parametrize(
    "operation",
    [
        ADD,
        MULTIPLY,
        SIGMOID_GATE,
        GELU_GATE,
        Elementwise(Kind.SCALE, 0.3),
        Elementwise(Kind.SOFTCAP, limit=3.0),
    ],
    ids=lambda each: each.kind.name,
)
def test_elementwise(kernels, reference, operation):
    a = torch.linspace(-60, 60, 5 * 67).view(5, 67)
    b = None if operation.kind in (Kind.SCALE, Kind.SOFTCAP) else torch.randn(5, 1)
    reference.elementwise(operation, a, b, expected := poisoned(5, 67))
    with Guarded(5, 67) as out:
        kernels.elementwise(operation, strided(a), b, out)
    assert_close(out, expected, torch.float32)
    kernels.elementwise(operation, last := a[-1:].clone(), None if b is None else b[-1:], last)
    assert_same_bits(last, out[-1:])


def test_a_norm_of_each_head(kernels, reference):
    x, weight = torch.randn(7, 3, 50)[..., :41], torch.randn(41)
    ours, expected, alone = poisoned(3, 7, 3, 41)
    kernels.rms_norm(x, weight, 1e-6, ours)
    reference.rms_norm(x, weight, 1e-6, expected)
    kernels.rms_norm(x[4:5, 1], weight, 1e-6, alone[4:5, 1])
    assert_close(ours, expected, torch.float32)
    assert_same_bits(alone[4, 1], ours[4, 1])


def test_adapters_ignore_their_neighbours_their_slot_and_the_room_for_larger_ranks(kernels, reference):
    widths, depth = (70, 9), 83
    units = [
        [
            LowRank(torch.randn(rank, depth), torch.randn(width, rank), torch.rand(rank) / 9)
            if rank
            else None
            for rank, width in zip(ranks, widths, strict=True)
        ]
        for ranks in [(3, 16), (0, 0), (20, 0)]
    ]
    x, base = torch.randn(23, depth), torch.randn(23, sum(widths))
    slots = torch.randint(-1, 3, (23,))

    def run(kernels, rows, order, room):
        lora = Lora.empty(3, widths, depth, room, torch.float32, torch.device("cpu"))
        for each in (lora.a, lora.b, lora.scales):
            each.fill_(torch.nan)
        lora.place(0, 3, lora.packed([units[each] for each in order]))
        members = [(slots[rows] == each).nonzero()[:, 0] for each in order]
        starts = torch.tensor([0, *map(len, members)]).cumsum(0).int()
        pairs = torch.cat([*members, torch.full((len(x[rows]) - starts[-1],), -(2**30))]).int()
        kernels.add_lora(x[rows], lora, Groups(starts, pairs), out := base[rows].clone())
        return out

    ours = run(kernels, slice(None), (0, 1, 2), 20)
    assert_close(ours, run(reference, slice(None), (0, 1, 2), 20), torch.float32)
    assert_same_bits(ours[slots.abs() == 1], base[slots.abs() == 1])
    assert_same_bits(run(kernels, slice(5, 14), (2, 0, 1), 64), ours[5:14])


def test_pairs_are_grouped_by_adapter_and_expert(kernels, reference):
    routing = experts.route(reference, torch.randn(19, 6), 2, held=range(1, 5))
    slots = torch.randint(-1, 3, (19,)).int()
    ours, expected = (Groups(torch.full((13,), -7).int(), torch.full((38,), -7).int()) for _ in range(2))
    kernels.group_by_adapter(slots, routing, ours)
    reference.group_by_adapter(slots, routing, expected)
    count = expected.starts[-1]
    assert 0 < count < 38
    assert (ours.starts.tolist(), ours.pairs[:count].tolist()) == (
        expected.starts.tolist(),
        expected.pairs[:count].tolist(),
    )


@pytest.mark.parametrize("groups", [(1, 1), (4, 2)], ids=str)
def test_grouped_routing(kernels, reference, groups):
    logits, scoring = torch.randn(9, 12), Scoring(torch.rand(12) + 1, torch.randn(12) / 4, *groups)

    def route(kernels):
        ids, pairs, starts = (torch.full(shape, -7).int() for shape in [(9, 3), (27,), (13,)])
        kernels.route(logits, True, routing := Routing(12, 0, ids, poisoned(9, 3), pairs, starts), scoring)
        return routing

    ours, expected = route(kernels), route(reference)
    assert (ours.ids.tolist(), ours.pairs.tolist()) == (expected.ids.tolist(), expected.pairs.tolist())
    assert_close(ours.weights, expected.weights, torch.float32)


def _in_chunks(lengths, chunk):
    """Batches of all the sequences together, with the rows that each takes from them laid end to end."""
    tables = torch.arange(1, 1 + 4 * len(lengths)).int().view(-1, 4).flip(1)
    for start in range(0, max(lengths), chunk):
        spans = [
            (index, range(start, min(start + chunk, end))) for index, end in enumerate(lengths) if end > start
        ]
        spans.sort(key=lambda each: len(each[1]) > 1)
        indices, positions = zip(*((index, at) for index, span in spans for at in span), strict=True)
        rows = [sum(lengths[:index]) + at for index, at in zip(indices, positions, strict=True)]
        yield batch_of(indices, positions, [len(span) for _, span in spans], tables), rows


def test_the_delta_rule_has_the_same_bits_in_prefill_chunks_and_decode(kernels, reference):
    lengths, (key_heads, heads, key_size, value_size) = (7, 2), (1, 2, 12, 20)
    channels = 2 * key_heads * key_size + heads * value_size
    x, gates = torch.randn(9, channels), 3 * torch.randn(9, 2 * heads)
    weights = DeltaWeights(torch.randn(4, channels), torch.randn(heads), torch.randn(heads))

    def run(kernels, chunk):
        state = RecurrentState(poisoned(3, 3, channels), poisoned(3, heads, key_size, value_size))
        out = poisoned(9, heads * value_size)
        for batch, rows in _in_chunks(lengths, chunk):
            slots = torch.full((len(rows), 3), NO_SLOT).int()
            first, last = batch.query_starts[:-1], batch.query_starts[1:] - 1
            slots[first, 0] = torch.where(batch.positions[first] > 0, batch.seq_indices[first], NO_SLOT)
            slots[last, 1] = batch.seq_indices[last]
            slots[[row == 4 for row in rows], 2] = 2  # A snapshot.
            own = poisoned(len(rows), out.shape[1])
            kernels.gated_delta(
                strided(x[rows]), gates[rows], weights, replace(batch, state_slots=slots), state, own
            )
            out[rows] = own
        return torch.cat([out.flatten(), state.inputs.flatten(), state.matrices.flatten()])

    whole = run(kernels, 7)
    assert_close(whole, run(reference, 7), torch.float32)
    for chunk in (1, 3):
        assert_same_bits(run(kernels, chunk), whole)


@pytest.mark.parametrize(
    ("head_dim", "pairs", "latent_dim", "stored"),
    [(32, 4, 0, torch.float32), (48, 4, 40, torch.float32), (16, 8, 0, torch.float8_e4m3fn)],
    ids=["partial rope", "latent", "fp8"],
)
def test_other_caches_have_the_same_bits_in_prefill_and_decode(
    kernels, reference, head_dim, pairs, latent_dim, stored
):
    lengths, heads = (11, 2), 3
    qkv = torch.randn(13, (heads + (1 if latent_dim else 2)) * head_dim)
    qkv[3, -1] = 1e3 if stored != torch.float32 else 1  # FP8 saturates.
    angles = 7 * torch.rand(11, pairs)

    def run(kernels, chunk):
        cache = kernels.new_cache(9, 3, 1, head_dim, stored, latent_dim)
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        out = poisoned(13, heads * cache.value_dim)
        for batch, rows in _in_chunks(lengths, chunk):
            queries, own = poisoned(len(rows), heads * head_dim), poisoned(len(rows), out.shape[1])
            kernels.rope_and_cache(qkv[rows], None, Rope(angles.cos(), angles.sin()), batch, cache, queries)
            kernels.attention(queries, cache, batch, 0.2, own)
            out[rows] = own
        return out

    whole = run(kernels, 11)
    assert_close(whole, run(reference, 11), torch.float32)
    for chunk in (1, 4):
        assert_same_bits(run(kernels, chunk), whole)
