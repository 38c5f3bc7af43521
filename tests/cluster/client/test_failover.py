import pytest

from seriatim.cluster.client.failover import MAX_BLAMELESS_RETRIES, Failover
from seriatim.cluster.output.reorder import IntegrityError
from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.outcome import RetryableFailure
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import TokenRecord

SCORED, PLAIN = (Choice((1, 2, 3), SamplingParams(9, prompt_logprobs=k)) for k in (0, None))


def chunk(attempt, start, *tokens, choice=0, fingerprint="a", logprob=0.0, cached=0):
    records = tuple(TokenRecord(token, logprob) for token in tokens)
    return Chunk("r", attempt, choice, start, records, cached, fingerprint)


def resumed_after(*chunks, choices=(PLAIN,)):
    failover = Failover(EngineRequest("r", choices), 4)
    for each in chunks:
        failover.accept(each)
    failover.retry(RetryableFailure("lost", "shared"))
    return failover


def test_each_unfinished_choice_starts_one_record_back_with_its_prompt_and_output_apart():
    ended = Chunk("r", 0, 2, 0, (TokenRecord(4, finish="stop"),), 0, "a")
    chunks = chunk(0, 0, 2, 3, 7, 8), chunk(0, 0, 2, 3, choice=1), ended
    request = resumed_after(*chunks, choices=(SCORED, SCORED, PLAIN, PLAIN)).resubmission()
    assert [(c.prompt, c.num_records, c.output, c.needs_model) for c in request.choices] == [
        ((1, 2, 3), 3, (7,), True),
        ((1, 2, 3), 1, (), True),
        ((1, 2, 3), 0, (), False),
        ((1, 2, 3), 0, (), True),
    ]


def test_the_repeated_record_and_an_old_attempts_chunks_are_dropped():
    failover = resumed_after(chunk(0, 0, 5, 6, cached=2))
    assert failover.accept(chunk(0, 2, 9)) is None
    assert failover.accept(chunk(1, 1, 6, 7, cached=3)) == chunk(1, 2, 7, cached=2)


@pytest.mark.parametrize(
    "other", [chunk(1, 1, 9), chunk(1, 1, 6, logprob=-0.0), chunk(1, 1, 6, fingerprint="b")]
)
def test_an_engine_that_does_not_repeat_the_last_record_exactly_is_not_believed(other):
    with pytest.raises(IntegrityError):
        resumed_after(chunk(0, 0, 5, 6)).accept(other)


@pytest.mark.parametrize(
    ("limit", "blames", "alone", "code"),
    [
        (4, ["shared", "none", "shared", "sole"], [False, False, True], "request_fails_engines"),
        (2, ["shared"] * 3, [False, True], "too_many_failovers"),
        (0, ["declined", "none"], [False], "engine_unavailable"),
        (4, ["none"] * (MAX_BLAMELESS_RETRIES + 1), [False] * MAX_BLAMELESS_RETRIES, "engine_unavailable"),
    ],
)
def test_attempts_are_bounded_and_the_third_runs_alone(limit, blames, alone, code):
    failover = Failover(EngineRequest("r", (PLAIN,)), limit)
    seen = []
    with pytest.raises(RequestError, match="the cause") as caught:
        for blame in blames:
            failover.retry(RetryableFailure("the cause", blame))
            seen.append(failover.resubmission().is_suspect)
    assert (seen, caught.value.code) == (alone, code)
    assert ("X-Should-Retry" in caught.value.headers) == (code != "engine_unavailable")
