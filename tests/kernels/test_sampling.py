import math

import pytest
import torch

from seriatim.kernels.interface import NO_TOKEN, Logprobs
from seriatim.kernels.reference.sampling import philox
from tests.support.bits import assert_same_bits, poisoned
from tests.support.sampling import SETTINGS, check_rewriting, make_state, pick


def exact_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    p = (logits.double() / temperature).softmax(0)
    p[p < min_p * p.max()] = 0
    ranked, order = p.sort(descending=True)
    ranked[top_k or len(p) :] = 0
    ranked[(ranked.cumsum(0) - ranked) / ranked.sum() >= top_p] = 0
    return torch.zeros_like(p).scatter(0, order, ranked / ranked.sum())


def test_philox_gives_its_published_answers():
    zeros = torch.zeros(1, 4).long()
    ones = torch.full((1, 4), 0xFFFFFFFF)
    assert philox((0, 0), zeros).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]
    assert philox((0xFFFFFFFF,) * 2, ones).tolist() == [[0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]]


@pytest.mark.parametrize(
    "settings", [*SETTINGS, {"temperature": 0.0}, {"top_p": 0.0}, {"min_p": 1.0}], ids=str
)
def test_picks_what_the_reference_picks(kernels, reference, settings):
    scores = 3 * torch.randn(60, 3001)
    scores[::3] = scores[::3].round()  # Ties, at the peak and at every cut-off.
    scores[:, 5:900:2] = -math.inf
    seeds = torch.randint(-(2**63), 2**63 - 1, (60,))
    given = {"seed": seeds, "choice": torch.arange(60) % 4, "vocab_limit": 2990, **settings}
    positions = torch.randint(0, 10**5, (60,))
    assert (
        pick(kernels, scores, positions, **given).tolist()
        == pick(reference, scores, positions, **given).tolist()
    )


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("varied", ["seed", "positions", "choice"])
def test_frequencies_match_the_exact_distribution(kernels, settings, varied):
    draws = 40_000
    logits = 1.2 * torch.randn(37)
    picks = pick(kernels, logits.expand(draws, -1), **{varied: torch.arange(draws)}, **settings)
    counts = picks.bincount(minlength=37)
    expected = draws * exact_distribution(logits, **settings)
    assert counts[expected == 0].sum() == 0
    common = expected > 5
    chi_square = ((counts - expected)[common] ** 2 / expected[common]).sum()
    freedom = int(common.sum()) - 1
    assert torch.special.gammaincc(torch.tensor(freedom / 2), chi_square / 2) > 1e-4


def test_greedy_ties_go_to_the_lower_id_and_padding_never_wins(kernels):
    scores = torch.zeros(1, 100)
    scores[0, [40, 41, 77]] = 1.0
    scores[0, 95] = 9.0
    assert pick(kernels, scores, temperature=0.0, vocab_limit=90).tolist() == [40]


@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_with_no_finite_score_has_no_token(kernels, reference, value, temperature):
    for each in (kernels, reference):
        assert pick(each, torch.full((1, 50), value), temperature=temperature).tolist() == [NO_TOKEN]


def test_biases_and_penalties_have_their_documented_values(kernels, reference):
    logits = torch.tensor([[4.0, -4.0, 4.0, -4.0, 4.0, 1.0]])
    penalties = {"repetition_penalty": 2.0, "frequency_penalty": 0.25, "presence_penalty": 1.0}
    biases = {"num_biases": 2, "bias_ids": [[2, 5, 4]], "bias_values": [[2.0, -3.0, 50.0]]}
    state = make_state(1, 6, history=[[0, 1, 2, 2, 2, 3, 4]], prompt_len=3, **penalties, **biases)
    for each in (kernels, reference):
        out = poisoned(1, 6)
        each.adjust_logits(logits, torch.tensor([0]).int(), torch.tensor([6]).int(), state, out)
        assert out.tolist() == [[2.0, -8.0, 1.5, -9.25, 4.0, -2.0]]


@pytest.mark.parametrize(
    ("vocab", "width"), [(31, 31), (64, 64), (64, 99), (151665, 151665), (151665, 151936)]
)
def test_masks_agree_with_the_reference_on_strided_rows(kernels, reference, vocab, width):
    ours = torch.randn(5, width + 9)
    words = -(-vocab // 32)
    expected = ours.clone()
    rows = torch.tensor([3, 0]).int()
    masks = torch.randint(-(2**31), 2**31, (2, words + 3)).int()[:, 1 : words + 1]
    masks[1, -1] = -1
    kernels.apply_mask(ours[:, 2 : width + 2], rows, masks, vocab)
    reference.apply_mask(expected[:, 2 : width + 2], rows, masks, vocab)
    assert expected[0, vocab + 1].isfinite()
    assert expected[rows, vocab + 2 : width + 2].isinf().all()
    assert_same_bits(ours, expected)
    with pytest.raises(ValueError, match="do not cover"):
        kernels.apply_mask(ours, rows, masks[:, 1:], vocab)


@pytest.mark.parametrize("vocab", [20, 1025, 49155])
def test_logprobs_agree_with_the_reference(kernels, reference, vocab):
    logits = 4 * torch.randn(6, vocab)
    logits[::2] = logits[::2].round()
    tokens = torch.randint(0, vocab, (6,)).int()
    num_top = torch.tensor([20, 0, 1, -1, 7, 20]).int()
    results = []
    for each in (kernels, reference):
        out = Logprobs(torch.zeros(6), torch.zeros(6).int(), torch.zeros(6, 20).int(), torch.zeros(6, 20))
        each.logprobs(logits, tokens, num_top, out)
        results.append(vars(out))
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)


@pytest.mark.parametrize("settings", [*SETTINGS, {"temperature": 0.0, "top_k": 3}], ids=str)
def test_rewrites_scores_as_the_reference_does(kernels, reference, settings):
    check_rewriting(kernels, reference, settings)
