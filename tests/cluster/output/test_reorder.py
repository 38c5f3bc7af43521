import asyncio
import json
import pickle
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seriatim.cluster.api.chat.handler import ChatHandler
from seriatim.cluster.api.chat.protocol import ChatRequest
from seriatim.cluster.api.completions.handler import CompletionHandler
from seriatim.cluster.api.completions.protocol import CompletionRequest
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.output.actor import OrderedOutput
from seriatim.cluster.output.reorder import IntegrityError, ReorderBuffer
from seriatim.cluster.protocol.chunk import Chunk, Chunks, Waits
from seriatim.cluster.protocol.json_text import dumps
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import (
    DraftCounts,
    ModelRunnerOutput,
    NewSequenceData,
    ScheduledSequence,
    SchedulerOutput,
    SequenceOutput,
    TokenRecord,
)
from tests.support.client import collect, user
from tests.system.matrix import essence


def chunk(start, *tokens, attempt=0, request_id="r"):
    return Chunk(request_id, attempt, 0, start, tuple(map(TokenRecord, tokens)))


@pytest.fixture
def buffer():
    opened = ReorderBuffer()
    opened.open(("r", 0), {0: 0})
    return opened


def test_only_the_gapless_prefix_is_released(buffer):
    assert buffer.put(chunk(2, 12, 13)) is None
    assert buffer.put(chunk(0, 10)) == chunk(0, 10)
    assert buffer.put(chunk(0, 10, 11)) == chunk(1, 11, 12, 13)
    assert buffer.put(chunk(3, 13)) is None


@pytest.mark.parametrize("start", [0, 5], ids=["released", "waiting"])
@pytest.mark.parametrize("other", [TokenRecord(2, 0.0), TokenRecord(1, -0.0)])
def test_a_repeat_that_differs_is_an_error(buffer, start, other):
    buffer.put(Chunk("r", 0, 0, start, (TokenRecord(1, 0.0),)))
    with pytest.raises(IntegrityError, match="twice"):
        buffer.put(Chunk("r", 0, 0, start, (other,)))


def test_a_record_after_the_finish_is_an_error(buffer):
    with pytest.raises(IntegrityError, match="after the finish"):
        buffer.put(Chunk("r", 0, 0, 0, (TokenRecord(1, finish="stop"), TokenRecord(2))))


def test_a_chunk_after_the_finish_is_an_error(buffer):
    buffer.put(Chunk("r", 0, 0, 0, (TokenRecord(1, finish="stop"),)))
    with pytest.raises(IntegrityError, match="after the finish"):
        buffer.put(chunk(1, 2))


def test_records_cross_between_processes_whole():
    details = [(), (0.0,), (-0.0, 0), (None, None, ((3, -0.5),)), (None, None, (), "stop")]
    records = (*(TokenRecord(0, *each) for each in details), TokenRecord(-1, failure="masked"))
    messages = [
        Chunks([Chunk("r", 1, 2, 3, records, 4, "f", Waits(0.5, 1.5)), chunk(0, 7)]),
        ModelRunnerOutput(
            1, (SequenceOutput(2, 3, 4, records), SequenceOutput(5, 6, 7, ())), DraftCounts(1, 2, 3)
        ),
        SchedulerOutput(
            1,
            (NewSequenceData(0, 1, 2, (3,), 1, 0, 1, 0, SamplingParams(5)),),
            (ScheduledSequence(0, 1, 2, 3, 4, ((5,),), 6),),
        ),
    ]
    assert repr(pickle.loads(pickle.dumps(messages))) == repr(messages)


def test_chunks_of_an_older_attempt_or_a_closed_id_are_dropped(buffer):
    buffer.put(chunk(0, 10))
    buffer.close(("r", 0))
    buffer.open(("r", 1), {0: 1})
    assert buffer.put(chunk(1, 99)) is None
    assert buffer.put(chunk(0, 99, attempt=1, request_id="never opened")) is None
    assert buffer.put(chunk(1, 11, attempt=1)) == chunk(1, 11, attempt=1)
    with pytest.raises(IntegrityError, match="starts at 1"):
        buffer.put(chunk(0, 10, attempt=1))


def test_the_actor_reports_unwanted_choices_and_a_broken_request_spares_the_rest():
    async def scenario():
        actor = OrderedOutput()
        for name in ("r", "other", "stopped"):
            await actor.open((name, 0), {0: 0})
        await actor.close_choice(("stopped", 0), 0)
        chunks = [
            chunk(3, 1),
            chunk(3, 2),
            chunk(0, 7, request_id="other"),
            chunk(0, 7, request_id="stopped"),
        ]
        return await actor.put(chunks), await actor.take(60)

    unwanted, (ready, broken, *_) = asyncio.run(scenario())
    assert (unwanted, ready, list(broken)) == (
        [("stopped", 0, 0)],
        [chunk(0, 7, request_id="other")],
        [("r", 0)],
    )


PHRASES = ["la", " la", "a", "b", " ", "山", "🦉", "𠮷", "é", "maple", " cedar", "<|im_start|>"]


@st.composite
def transcripts(draw, api):
    """A request, and a log for each of its choices that may hold split characters and stray bytes."""
    body = {
        "n": draw(st.integers(1, 3)),
        "seed": 1,
        "stop": draw(st.lists(st.sampled_from([" la la", "ab", "🦉", "le ce", "\ufffd", "山é"]), max_size=2)),
        "include_stop_str_in_output": draw(st.booleans()),
        "skip_special_tokens": draw(st.booleans()),
        "min_tokens": draw(st.integers(0, 3)),
        "return_token_ids": True,
    }
    if draw(st.booleans()):
        body |= {"messages": user("Go."), "logprobs": True, "top_logprobs": 1, "template_date": "2030-01-02"}
    else:
        body |= {"prompt": [70, 71, 72], "logprobs": 1, "echo": draw(st.booleans())}
    words = st.sampled_from(PHRASES).map(api.encode) | st.integers(0, 370).map(lambda token: [token])
    logs = []
    for _ in range(body["n"]):
        tokens = [71, 72] if body.get("echo") else []
        tokens += [token for word in draw(st.lists(words, min_size=1, max_size=10)) for token in word]
        records = [TokenRecord(token, -i / 7, 2, ((5, -i / 9),)) for i, token in enumerate(tokens)]
        logs.append([*records[:-1], records[-1]._replace(finish=draw(st.sampled_from(["stop", "length"])))])
    return body, logs


@st.composite
def deliveries(draw, logs):
    """Messages of chunks that cover every log: regrouped, overlapping, repeated and shuffled."""
    spans = []
    for choice, log in enumerate(logs):
        cuts = sorted({0, len(log), *draw(st.lists(st.integers(0, len(log))))})
        for start, end in pairwise(cuts):
            spans.append((choice, draw(st.integers(0, start)), end))
    spans += draw(st.lists(st.sampled_from(spans), max_size=5))
    messages = [[]]
    for choice, start, end in draw(st.permutations(spans)):
        messages[-1].append(
            (choice, start, tuple(TokenRecord(*record) for record in logs[choice][start:end]))
        )
        if draw(st.booleans()):
            messages.append([])
    return messages


def reply_to(api, body, messages, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    endpoint, kind = (
        (ChatHandler, ChatRequest) if "messages" in body else (CompletionHandler, CompletionRequest)
    )
    handler = endpoint(api.model, kind(**body, **options), RequestContext())
    buffer = ReorderBuffer()
    buffer.open(("r", 0), dict.fromkeys(range(body["n"]), 0))

    async def events():
        for message in messages:
            released = [buffer.put(Chunk("r", 0, *part)) for part in message]
            yield [event for ready in released if ready for event in handler.reply.feed(ready)]

    async def run():
        if stream:
            return [part.data async for batch in handler.stream(events()) for part in batch]
        return await handler.whole(events())

    return json.loads(dumps(asyncio.run(run())))


@settings(max_examples=400)
@given(data=st.data())
def test_any_reordering_repeating_and_regrouping_gives_the_same_reply(api, data):
    body, logs = data.draw(transcripts(api))
    orderly = [[(choice, 0, tuple(log))] for choice, log in enumerate(logs)]
    messy = data.draw(deliveries(logs))
    whole = reply_to(api, body, orderly, stream=False)
    assert [choice["index"] for choice in whole["choices"] if choice["finish_reason"]] == list(
        range(body["n"])
    )
    assert essence(reply_to(api, body, messy, stream=False)) == essence(whole)

    streams = [reply_to(api, body, messages, stream=True) for messages in (orderly, messy)]
    by_choice = [
        sorted((c for part in s for c in part["choices"]), key=lambda c: c["index"]) for s in streams
    ]
    assert by_choice[0] == by_choice[1]
    assert essence(collect(streams[1])) == essence(whole)
