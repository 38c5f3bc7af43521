import pytest
from hypothesis import given
from hypothesis import strategies as st

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.config.worker import Speculation
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.spec_decode import ngram
from seriatim.workers.spec_decode.ngram import NgramSearch
from seriatim.workers.spec_decode.proposer import Proposer
from tests.support import simulated_gpu
from tests.support.in_process import InProcess, local_engine
from tests.system import matrix


def propose(text, most=9, shortest=2, longest=4):
    lookup = NgramSearch(Speculation("ngram", most, shortest, longest))
    return bytes(lookup.propose(list(text.encode()), most)).decode()


@pytest.mark.parametrize(
    ("text", "draft"),
    [
        ("a", ""),
        ("abcb", ""),
        ("ab12 ab34 ab", "34 "),  # The latest of equals.
        ("xab12-ab34 xab", "12-"),  # The longest.
        ("the tide goes out, the tide", " goes ou"),  # As far again as the two have agreed.
        ("ababab", "abab"),  # A loop goes on round.
    ],
)
def test_a_draft_is_what_followed_the_best_match(text, draft):
    assert propose(text) == draft


@given(st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), min_size=1, max_size=40), st.integers(1, 3))
def test_a_proposer_that_has_followed_the_tokens_agrees_with_a_search_of_all_of_them(tokens, shortest):
    lookup = NgramSearch(Speculation("ngram", 1, shortest, 4))
    for count in range(1, len(tokens) + 1):
        seen = tokens[:count]
        ends = [e for n in range(shortest, 5) for e in range(n, count) if seen[e - n : e] == seen[-n:]]
        assert lookup.propose(seen, 1) == [seen[end] for end in ends[-1:]]


class Seer(Proposer):
    """It knows every answer, so drafts are long and mostly right, and run into stops, masks and grammars."""

    answers = []

    def start(self, seq_index):
        pass

    def propose(self, requests):
        return [self._draft(tokens, most) for _, tokens, most in requests]

    def _draft(self, tokens, most):
        answer = next((each for each in self.answers if each[: len(tokens)] == tokens), [])
        ahead = (answer[len(tokens) :] + [1] * most)[:most]
        return [1 if (len(tokens) + i) % 11 == 0 else token for i, token in enumerate(ahead)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_right_drafts_save_passes_and_change_no_byte(tiny, monkeypatch, device):
    plain = InProcess(tiny, **matrix.SHARED, **matrix.PLAIN)
    scheduler = plain.source.engine.scheduler
    answers = []
    end = scheduler._end
    monkeypatch.setattr(scheduler, "_end", lambda each: (answers.append(each.tokens), end(each)))
    expected = matrix.alone(plain)
    monkeypatch.setattr(Seer, "answers", answers)
    monkeypatch.setattr(ngram, "NgramProposer", Seer)

    settings = {"speculative_config": {}, "max_num_seqs": 2, **matrix.SHARED}
    with simulated_gpu.installed(cpu_kernels=True):
        api = InProcess(tiny, **(matrix.GPU if device == "cuda" else {}) | settings)
        replies = api.ask_together(list(matrix.REQUESTS.values()), stream=True)
    assert dict(zip(matrix.REQUESTS, map(matrix.essence, replies), strict=True)) == expected
    assert api.source.engine.runner.num_layers_run < plain.source.engine.runner.num_layers_run / 3
    assert api.drafts().num_accepted > api.drafts().num_drafts


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_passes_that_drafts_left_over_stay_within_the_sequences_blocks(tiny, monkeypatch, device):
    """Past them, a sequence index's table still names the blocks of an earlier sequence."""
    settings = {"model": str(tiny), "speculative_config": {}, "max_num_seqs": 1, "block_size": 16}
    prompt = tuple(range(10, 27))
    params = SamplingParams(32, temperature=0.0, logit_bias=((5, 100.0),))
    monkeypatch.setattr(NgramSearch, "propose", lambda self, tokens, most: [5] if len(tokens) < 24 else [])
    with simulated_gpu.installed(cpu_kernels=True):
        engine = local_engine(Settings(**(matrix.GPU if device == "cuda" else {}) | settings))
        forward = engine.runner._graph_runner
        stops = []
        launch = forward.launch
        forward.launch = lambda spans, *rest: (
            stops.extend(span.stop for span in spans),
            launch(spans, *rest),
        )
        ((records,),) = engine.generate([EngineRequest("r", (Choice(prompt, params),))]).values()
    assert [record.token_id for record in records] == [5] * 32
    assert engine.scheduler.draft_counts.num_accepted > 0
    assert max(stops) == 3 * 16
