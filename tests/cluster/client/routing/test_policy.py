from itertools import count

import pytest

from seriatim.cluster.client.routing.policy import Candidate, by_prefix, in_turn
from seriatim.cluster.client.routing.prefixes import PrefixIndex, prefix_hashes_of
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.protocol.images import Grid, ImageSpan
from seriatim.workers.protocol.sampling_params import SamplingParams

TURNS = count(1)


def prefix_hashes(prompt, salt=None, images=()):
    return prefix_hashes_of(
        EngineRequest("r", (Choice(tuple(prompt), SamplingParams(1), images=images),), salt)
    )


@pytest.fixture
def engines():
    pair = [Candidate(), Candidate()]
    for each in pair:
        each.index.max_tokens = 100_000
    return pair


def route(engines, prompt, policy=by_prefix):
    return engines.index(policy(engines, prefix_hashes(prompt), next(TURNS)))


def test_a_match_ends_where_the_tokens_the_salt_or_an_image_differ():
    index = PrefixIndex()
    image = ImageSpan("one", 40, 44, Grid(1, 4))
    index.max_tokens = 1000
    index.add(prefix_hashes([1] * 100, images=(image,)))
    others = [
        prefix_hashes([1] * 200, images=(image,)),
        prefix_hashes([1] * 70 + [2] * 30, images=(image,)),
        prefix_hashes([1] * 100, images=(image._replace(key="two"),)),
        prefix_hashes([1] * 100, "salt", (image,)),
    ]
    assert list(map(index.match, others)) == [96, 64, 32, 0]


def test_the_index_forgets_the_oldest_prompts_tail_first_and_a_long_prompt_has_few_marks():
    index = PrefixIndex()
    index.max_tokens = 96
    for token in (1, 2):
        index.add(prefix_hashes([token] * 64))
    assert [index.match(prefix_hashes([token] * 64)) for token in (1, 2)] == [32, 64]
    assert len(prefix_hashes([1] * 131_072)) < 128


def test_new_prefixes_are_dealt_out_despite_a_shared_header_and_then_stay(engines):
    prompts = [[0] * 32 + [first] * 400 for first in range(1, 6)]
    homes = [route(engines, prompt) for prompt in prompts]
    assert homes == [0, 1, 0, 1, 0]
    assert [route(engines, [*prompt, 9, 9]) for prompt in prompts] == homes
    assert [route(engines, prompt, in_turn) for prompt in prompts] == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("length", "loads", "chosen"),
    [(4000, (3, 0), 0), (4000, (5, 0), 1), (4000, (120, 100), 0), (4000, (130, 100), 1), (32, (1, 0), 1)],
)
def test_a_prefix_yields_to_load(engines, length, loads, chosen):
    assert route(engines, [1] * length) == 0
    engines[0].own_load, engines[1].other_load = loads
    assert route(engines, [1] * length) == chosen
