import math

import pytest
import torch

from seriatim.kernels.interface import NO_TOKEN, Logprobs
from seriatim.kernels.triton import sampler_calls
from tests.support import interpreter
from tests.support.bits import Guarded, assert_same_bits, strided
from tests.support.sampling import SETTINGS, check_rewriting, make_state, pick


@pytest.fixture
def kernels(monkeypatch):
    """With small tiles, so that a small vocabulary has several."""
    monkeypatch.setattr(sampler_calls, "VOCAB_TILE", 256)
    torch.manual_seed(0)
    return interpreter.kernels(torch.bfloat16)


@pytest.mark.parametrize(
    "settings",
    [*SETTINGS, {"temperature": 0.0}, {"temperature": 1e-40}, {"top_p": 0.0}, {"min_p": 1.0}, {"top_k": 700}],
    ids=str,
)
def test_picks_what_the_reference_picks(kernels, reference, settings):
    scores = 1.5 * torch.randn(6, 701)
    scores[::3] = scores[::3].round()  # Ties, at the peak and at every cut-off.
    scores[:, 5:300:2] = -math.inf
    scores[1, :256] = -math.inf
    scores[2, 4] = math.nan
    seeds = torch.randint(-(2**63), 2**63 - 1, (6,))
    given = {"seed": seeds, "choice": torch.arange(6) % 4, "vocab_limit": 690, **settings}
    positions = torch.randint(0, 10**5, (6,))
    picks = [pick(each, strided(scores), positions, **given).tolist() for each in (kernels, reference)]
    assert picks[0] == picks[1]


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.7}], ids=str)
def test_a_cut_off_keeps_the_token_on_it_and_none_below(kernels, settings):
    scores = torch.full((1, 300), -math.inf)
    scores[0, [299, 7, 100]] = torch.tensor([0.4, 0.31, 0.27]).log()
    assert set(pick(kernels, scores.expand(14, -1), torch.arange(14), **settings).tolist()) == {299, 7}


def test_greedy_ties_go_to_the_lower_id_and_padding_never_wins(kernels):
    scores = torch.zeros(1, 900)
    scores[0, [300, 301, 777]] = 1.0
    scores[0, 895] = 9.0
    assert pick(kernels, scores, temperature=0.0, vocab_limit=890).tolist() == [300]


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {"top_k": 2, "top_p": 0.5}], ids=str)
def test_a_row_with_no_finite_score_has_no_token(kernels, settings):
    scores = torch.tensor([[-math.inf], [math.inf], [math.nan]]).expand(-1, 300)
    assert pick(kernels, scores, **settings).tolist() == [NO_TOKEN] * 3


def test_biases_and_penalties_agree_with_the_reference(kernels, reference):
    logits = torch.randn(3, 600)
    seq_indices = torch.tensor([2, 0, 1]).int()
    positions = torch.tensor([1100, 9, 30]).int()
    state = make_state(
        3,
        600,
        history=torch.randint(0, 600, (3, 1200)),
        prompt_len=[4, 30, 500],
        repetition_penalty=[1.0, 1.0, 1.3],
        frequency_penalty=[0.25, 0.0, -0.5],
        presence_penalty=[0.0, 0.0, 1.0],
        num_biases=[0, 5, 400],
        bias_ids=torch.stack([torch.randperm(600) for _ in range(3)]),
        bias_values=torch.randn(3, 600),
    )
    with Guarded(3, 600) as ours, Guarded(3, 600) as expected:
        kernels.adjust_logits(strided(logits), seq_indices, positions, state, ours)
        reference.adjust_logits(logits, seq_indices, positions, state, expected)
    assert_same_bits(ours, expected)


@pytest.mark.parametrize(("vocab", "width"), [(31, 31), (64, 99), (1001, 1001), (1001, 1300)])
def test_masks_agree_with_the_reference(kernels, reference, vocab, width):
    expected = torch.randn(5, width)
    rows = torch.tensor([3, 0]).int()
    masks = strided(torch.randint(-(2**31), 2**31, (2, -(-vocab // 32))).int())
    with Guarded(5, width) as ours:
        kernels.apply_mask(ours.copy_(expected), rows, masks, vocab)
    reference.apply_mask(expected, rows, masks, vocab)
    assert expected.isinf().any()
    assert_same_bits(ours, expected)


def score(kernels, logits, tokens, num_top):
    rows = len(logits)
    tops = [strided(torch.zeros(rows, 20, dtype=dtype)) for dtype in (torch.int32, torch.float32)]
    out = Logprobs(torch.zeros(rows), torch.zeros(rows).int(), *tops)
    kernels.logprobs(strided(logits), torch.tensor(tokens).int(), torch.tensor(num_top).int(), out)
    return vars(out)


@pytest.mark.parametrize("vocab", [20, 257, 1100])
def test_logprobs_agree_with_the_reference(kernels, reference, vocab):
    logits = 4 * torch.randn(6, vocab)
    logits[::2] = logits[::2].round().clamp(max=0) * torch.tensor([1.0, -0.0]).repeat(vocab)[:vocab]
    logits[4, : vocab - 3] = -math.inf
    case = (logits, [3, vocab - 1, 0, 1, vocab - 2, NO_TOKEN], [20, 0, 1, -1, 7, 20])
    torch.testing.assert_close(score(kernels, *case), score(reference, *case), atol=2e-5, rtol=0)


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf])
def test_one_overflow_spoils_the_rows_logprobs_and_reads_nothing_outside(kernels, value):
    logits = torch.randn(2, 20)
    logits[0, 19] = value
    logits[1] = value
    assert score(kernels, logits, [3, 3], [20, 20])["chosen"].isnan().all()


@pytest.mark.parametrize("settings", [*SETTINGS, {"temperature": 0.0, "top_k": 3}], ids=str)
def test_rewrites_scores_as_the_reference_does(kernels, reference, settings):
    check_rewriting(kernels, reference, settings)
