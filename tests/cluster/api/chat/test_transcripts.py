"""Transcripts of every format, replayed through both endpoints."""

import asyncio
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from seriatim.cluster.api.chat.handler import ChatHandler
from seriatim.cluster.api.chat.protocol import ChatRequest
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.responses.handler import ResponseHandler
from seriatim.cluster.api.responses.protocol import InputItem, ResponsesRequest
from seriatim.cluster.protocol.json_text import dumps
from tests.support import checkpoints
from tests.support.call_formats import FAMILY_DIALECTS, FAMILY_TRANSCRIPTS
from tests.support.client import collect, events_of, user
from tests.support.dialects import DIALECTS, TRANSCRIPTS, said_in, script, tools
from tests.support.responses import essence_of, final_of, respond, said_in_response
from tests.system.matrix import essence

COMMON = {"seed": 1, "template_date": "2030-01-02", "top_logprobs": 1}
CHAT = {**COMMON, "messages": user("Go."), "tools": tools(), "logprobs": True, "return_token_ids": True}
RESPONSE = {**COMMON, "input": "Go.", "tools": tools(flat=True), "store": False}
EVERY_TRANSCRIPT = TRANSCRIPTS | FAMILY_TRANSCRIPTS
LONG = [pytest.param(each, marks=pytest.mark.long) for each in FAMILY_DIALECTS]
CASES = [
    pytest.param(dialect, each, id=f"{dialect} {i}")
    for dialect, listed in EVERY_TRANSCRIPT.items()
    for i, each in enumerate(listed)
]


@pytest.mark.parametrize(("dialect", "transcript"), CASES)
def test_each_is_read_rightly_and_in_openais_types(speaking, dialect, transcript):
    expected = (transcript.content, transcript.reasoning, transcript.calls, transcript.finish)
    script(api := speaking(dialect), transcript.said)
    whole = api.ask(CHAT)
    chunks = events_of(api.post({**CHAT, "stream": True}))
    ChatCompletion.model_validate(whole)
    assert all(map(ChatCompletionChunk.model_validate, chunks))
    assert said_in(whole) == said_in(collect(chunks)) == expected
    ids = [call["id"] for call in whole["choices"][0]["message"].get("tool_calls", ())]
    assert len(set(ids)) == len(transcript.calls)
    for stream in (False, True):
        assert said_in_response(response := respond(api, RESPONSE, stream)) == expected
        assert [item["call_id"] for item in response["output"] if "call_id" in item] == ids


@pytest.mark.parametrize(
    ("dialect", "reasoning", "answer"),
    [
        ("qwen3", "<think>The moon pulls on the sea.</think>", "Twice a day."),
        ("qwen3", "", "Twice a day."),
        ("harmony", "<|message|>The moon pulls on the sea.<|end|>", "Twice a day."),
    ],
)
def test_exactly_the_reasonings_tokens_are_counted(speaking, dialect, reasoning, answer):
    api = speaking(dialect)
    final = "<|start|>assistant<|channel|>final<|message|>"
    said = f"<|channel|>analysis{reasoning}{final}" if dialect == "harmony" else reasoning
    script(api, said + answer)
    whole, _ = asyncio.run(replay(api))
    assert said_in(whole)[0] == answer
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": len(api.encode(reasoning))}


def sent(value):
    return json.loads(dumps(value))


async def replay(api, **fields):
    """With no HTTP, which makes thousands of replays cheap. Gives the chat reply and its chunks."""
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    handler = ChatHandler(api.model, ChatRequest(**CHAT, **fields, **streaming), RequestContext())
    chunks = sent(
        [chunk.data async for batch in handler.stream(api.source.events(handler.reply)) for chunk in batch]
    )
    handler = ChatHandler(api.model, ChatRequest(**CHAT, **fields), RequestContext())
    whole = sent(await handler.whole(api.source.events(handler.reply)))
    assert essence(collect(chunks)) == essence(whole)

    handler = ResponseHandler(
        api.model,
        ResponsesRequest(**RESPONSE, **fields),
        RequestContext(),
        [],
        [InputItem(role="user", content="Go.")],
    )
    events = [event async for batch in handler.stream(api.source.events(handler.reply)) for event in batch]
    response = final_of(sent([*events, handler.last_event()]))
    usage = whole["usage"]
    assert said_in_response(response) == said_in(whole)
    reasoning_tokens = usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0)
    assert [response["usage"][key] for key in ("input_tokens", "output_tokens", "output_tokens_details")] == [
        usage["prompt_tokens"],
        usage["completion_tokens"],
        {"reasoning_tokens": reasoning_tokens},
    ]
    assert reasoning_tokens <= usage["completion_tokens"]
    assert reasoning_tokens or not said_in(whole)[1] or not whole["choices"][0]["token_ids"]
    return whole, [[chunk["choices"] for chunk in chunks], essence_of(response), len(events)]


@pytest.mark.parametrize(
    "dialect", [pytest.param(each, marks=[pytest.mark.long] * ("spelt" in each)) for each in DIALECTS] + LONG
)
def test_cut_at_every_length_and_under_every_grouping_streams_and_wholes_agree(speaking, dialect):
    async def sweep(api):
        for transcript in EVERY_TRANSCRIPT[dialect]:
            tokens = script(api, transcript.said)
            for length in range(1, len(tokens)):
                api.source.group = 1 + length % 5
                whole, _ = await replay(api, max_completion_tokens=length)
                (choice,) = whole["choices"]
                assert (choice["token_ids"], choice["finish_reason"]) == (tokens[:length], "length")
                assert len(choice["logprobs"]["content"]) == length
                for (name, part), (right, arguments) in zip(
                    said_in(whole)[2], transcript.calls, strict=False
                ):
                    assert name == right and f"{arguments}\n</tool_call>".startswith(part.rstrip("\ufffd"))
            streams = []
            for api.source.group in (*range(1, 9), len(tokens)):
                streams.append((await replay(api))[1])
            assert all(stream == streams[0] for stream in streams)

    asyncio.run(sweep(speaking(dialect)))


@pytest.mark.parametrize("dialect", [*DIALECTS, *LONG])
@settings(max_examples=60)
@given(data=st.data())
def test_damaged_transcripts_agree_too_and_lose_no_word(speaking, dialect, data):
    """Pieces of two are spliced, with stray tokens and words between, and come in groups of any sizes."""
    api = speaking(dialect)
    word = "Ж"
    first, second = (api.encode(data.draw(st.sampled_from(EVERY_TRANSCRIPT[dialect])).said) for _ in range(2))
    pieces = [first[: data.draw(st.integers(0, len(first)))]]
    strays = st.sampled_from([api.encode(word), *([token] for token in {*first, *second})])
    pieces += [
        *data.draw(st.lists(strays, max_size=4)),
        api.encode(word),
        second[data.draw(st.integers(0, len(second))) :],
    ]
    tokens = [token for piece in pieces for token in piece if token not in api.model.eos_token_ids]
    api.source.tokens = [*tokens, checkpoints.EOS]
    fields = data.draw(st.sampled_from([{}, {}, {"skip_special_tokens": False}, {"stop": ["el", "\n\n"]}]))
    whole, expected = asyncio.run(replay(api, **fields))
    api.source.group = data.draw(st.lists(st.integers(1, 12), min_size=1))
    assert asyncio.run(replay(api, **fields))[1] == expected
    if "stop" not in fields:
        said = b"".join(map(api.model.vocabulary.piece, tokens)).decode(errors="replace")
        framing = r"to=\S+" if dialect == "harmony" else r'"(?:type|id)": "[^"]*"'  # Neither is text.
        spare = "".join(re.findall(framing, said.replace("<|message|>", " "))).count(word)
        assert 0 <= pieces.count(api.encode(word)) - repr(said_in(whole)).count(word) <= spare
