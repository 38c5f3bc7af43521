"""The limit on a reply, and the memory that open replies take."""

import asyncio
import json

import pytest

from seriatim.cluster.api.common import reply_memory
from seriatim.cluster.api.completions.handler import CompletionHandler
from seriatim.cluster.api.completions.protocol import CompletionRequest
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.protocol.json_text import JsonArray, dumps, pieces_of
from tests.cluster.api.server.test_middleware import Gated, held_open, play
from tests.support.client import COMPLETIONS, user
from tests.support.in_process import InProcess, ScriptedSource
from tests.system import matrix

SCORED = {"prompt": [5] * 200, "prompt_logprobs": 20, "n": 16, "max_tokens": 1}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [5] * 4000, "prompt_logprobs": 20, "n": 1024, "max_tokens": 1},
        {"prompt": [[5] * 4000] * 200, "echo": True, "logprobs": 20, "max_tokens": 0},
        {"messages": user("Go."), "logprobs": True, "top_logprobs": 20, "n": 1024, "max_tokens": 4000},
        {"token_ids": [5], "sampling_params": {"logprobs": 20, "n": 1024, "ignore_eos": True}},
    ],
    ids=["scores", "echoes", "chat", "generate"],
)
def test_a_reply_past_the_limit_is_refused_before_any_work(tiny, body, stream):
    api = InProcess(tiny, ScriptedSource())
    error = api.refusal(body | {"stream": stream})
    assert (error["code"], "--max-reply-bytes" in error["message"]) == ("reply_too_large", True)
    assert not api.source.requests


def test_the_reckoned_size_is_near_the_real_one(api):
    handler = CompletionHandler(api.model, CompletionRequest(**SCORED), RequestContext())
    assert 0.8 < handler.size.expected_bytes / len(api.post(SCORED).content) < 1.5


def test_a_prompts_scores_are_held_once_however_many_choices_show_them(api):
    async def pieces():
        handler = CompletionHandler(api.model, CompletionRequest(**SCORED), RequestContext())
        return pieces_of(await handler.whole(api.source.events(handler.reply)))

    listed = asyncio.run(pieces())
    held = {id(piece): len(piece) for piece in listed}
    assert 15 * sum(held.values()) < sum(map(len, listed))


def test_a_reply_of_many_messages_is_whole_and_has_its_length(api):
    response = api.post(SCORED | {"seed": 1})
    assert int(response.headers["content-length"]) == len(response.content) > 3 << 20
    assert matrix.essence(response.json()) == matrix.essence(api.ask(SCORED | {"seed": 1}, stream=True))


def test_a_reply_with_no_limit_of_its_own_fails_when_it_reaches_the_servers(tiny, monkeypatch):
    monkeypatch.setattr(reply_memory, "SMALL_BYTES", 0)
    api = InProcess(tiny, ScriptedSource(), max_reply_bytes=150_000)
    body = {"messages": user("Go."), "logprobs": True}
    api.source.tokens = [70] * 1500
    assert api.ask(body)["usage"]["completion_tokens"] == 1500
    api.source.tokens = [70] * 2000
    assert api.refusal(body)["code"] == "reply_too_large"
    assert api.ask(body, stream=True)["usage"]["completion_tokens"] == 2000  # A stream holds nothing.


def test_large_replies_wait_for_room_and_small_ones_do_not(tiny):
    api = InProcess(tiny, Gated(), max_reply_bytes=2 << 20)
    large = {"prompt": [5], "max_tokens": 1000, "logprobs": 20}

    async def scenario(session):
        held = [await held_open(api, session, large) for _ in range(2)]
        waiting = [asyncio.create_task(session.post(COMPLETIONS, json=large)) for _ in range(3)]
        late = await session.post(COMPLETIONS, json=large | {"deadline_s": 0.2})
        held.append(await held_open(api, session, {"prompt": [5], "max_tokens": 3}))
        assert (late.status_code, len(api.source.requests)) == (504, 3)
        api.source.go.set()
        assert {response.status_code for response in await asyncio.gather(*held, *waiting)} == {200}
        assert api.service.reply_memory._held.total() == 0

    play(api, scenario)


def test_arrays_as_text_write_the_same_json():
    items = [{"a": "\0 ]", "b": -0.0}, None, *range(600)]
    value = {"x": [JsonArray(), JsonArray(items).extend(JsonArray()).extend(JsonArray([1]))], "y": "\0"}
    assert dumps(value) == json.dumps({"x": [[], [*items, 1]], "y": "\0"}, separators=(",", ":")).encode()
