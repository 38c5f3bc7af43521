"""The Messages API over a scripted model: its replies, its prompts and its errors."""

import json

import anthropic
import pytest
from pydantic import BaseModel

from seriatim.cluster.protocol.errors import unavailable
from tests.support.client import user
from tests.support.dialects import DIAL, PING, TRANSCRIPTS, dial, hermes, script, tools
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.messages import (
    MESSAGES,
    anthropic_tools,
    ask,
    essence_of_message,
    events_in,
    said_in_message,
    with_sdk,
)
from tests.support.resuming import blocks_of, id_of

GO = {"messages": user("Go."), "seed": 1, "template_date": "2030-01-02"}
THINKS = "<think>Turn it up.</think>"
REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
USE = {"type": "tool_use", "id": "a", "name": "set_dial", "input": {"level": 3}}
CALL = {"id": "a", "function": {"name": "set_dial", "arguments": '{"level": 3}'}}


def text(said, **extra):
    return {"type": "text", "text": said, **extra}


def assistant(content, **extra):
    return {"role": "assistant", "content": content, **extra}


def system(content, **extra):
    return {"role": "system", "content": content, **extra}


def result(content, **extra):
    return {"type": "tool_result", "tool_use_id": "a", "content": content, **extra}


def as_input(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {"INVALID_JSON": arguments}


def prompt_of(api, body, path=MESSAGES):
    script(api, "Yes.")
    response = api.post({"template_date": "2030-01-02", "max_tokens": 5, **body}, path)
    assert response.status_code == 200, response.text
    assert "X-Seriatim-Ignored-Fields" not in response.headers
    return api.model.vocabulary.decode(api.source.requests[-1].choices[0].prompt)[0]


@pytest.mark.parametrize("dialect", ["harmony", "qwen3", "r1", "llama", "granite"])
def test_each_transcript_is_read_as_chat_reads_it_whole_or_streamed(speaking, dialect):
    api = speaking(dialect)
    for transcript in TRANSCRIPTS[dialect]:
        script(api, transcript.said)
        whole, streamed = (ask(api, {**GO, "tools": anthropic_tools()}, stream) for stream in (False, True))
        assert essence_of_message(whole) == essence_of_message(streamed)
        calls = [(name, as_input(arguments)) for name, arguments in transcript.calls]
        assert said_in_message(whole) == (transcript.content, transcript.reasoning, calls)
        assert whole["stop_reason"] == REASONS[transcript.finish]


def test_a_streams_events_come_in_anthropics_order(speaking):
    script(api := speaking("qwen3"), f"{THINKS}Sure.\n{hermes(dial(3))}")
    events = events_in(api.post({**GO, "tools": anthropic_tools(), "stream": True}, MESSAGES))
    steps = [
        (each.get("content_block") or each.get("delta") or {}).get("type", each["type"]) for each in events
    ]
    assert [step for step, before in zip(steps, [None, *steps], strict=False) if step != before] == [
        "message_start",
        *("thinking", "thinking_delta", "signature_delta", "content_block_stop"),
        *("text", "text_delta", "content_block_stop"),
        *("tool_use", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[-2]["usage"]["output_tokens"] == len(api.source.tokens)
    assert events[-2]["usage"]["output_tokens_details"] == {"thinking_tokens": len(api.encode(THINKS))}


def test_a_stream_resumes_after_any_event(speaking):
    script(api := speaking("qwen3"), f"<think>Hm.</think>Ok.{hermes(('ping', '{}'))}")
    body = {"messages": user("Go."), "tools": anthropic_tools(), "stream": True}
    blocks = blocks_of(api.post(body, MESSAGES))
    for count, block in enumerate(blocks, 1):
        rest = api.request("POST", MESSAGES, json=body, headers={"Last-Event-ID": id_of(block)})
        assert blocks_of(rest) == blocks[count:]
    other = {**body, "system": "Be brief."}
    refused = api.request("POST", MESSAGES, json=other, headers={"Last-Event-ID": id_of(blocks[0])})
    assert (refused.status_code, refused.json()["error"]["code"]) == (409, "request_changed")


SAME_PROMPTS = {
    "system blocks": (
        {
            "system": [text("x-anthropic-billing-header: cc_version=1;"), text("A", **CACHED), text("B")],
            "messages": [*user([text("C", **CACHED)]), *user("D")],
            "metadata": {"user_id": "someone"},
        },
        {"messages": [system("A\nB"), *user("C\nD")]},
    ),
    "a call and its result": (
        {
            "tools": anthropic_tools(**CACHED),
            "messages": [
                *user("Go."),
                assistant([{"type": "thinking", "thinking": "Hm.", "signature": "x"}, text("Ok."), USE]),
                *user([text("And?"), result([text("No"), text("dial.")], is_error=True)]),
            ],
        },
        {
            "tools": tools(),
            "messages": [
                *user("Go."),
                assistant("Ok.", reasoning="Hm.", tool_calls=[CALL]),
                {"role": "tool", "tool_call_id": "a", "content": "Error: No\ndial."},
                *user("And?"),
            ],
        },
    ),
    "a prefill": (
        {"messages": [*user("Go."), assistant("The")]},
        {"messages": [*user("Go."), assistant("The")], "continue_final_message": True},
    ),
    "an empty prefill": ({"messages": [*user("Go."), assistant([])]}, {"messages": user("Go.")}),
    "later system messages": (
        {"messages": [*user("A"), system("B", clear_at="next_user_message"), *user("C"), system("D")]},
        {"messages": [*user("A\nC"), system("D")]},
    ),
    "a document": (
        {"messages": user([{"type": "document", "title": "A", "source": {"type": "text", "data": "B"}}])},
        {"messages": user("A\nB")},
    ),
    "effort": ({**GO, "output_config": {"effort": "low"}}, {**GO, "reasoning_effort": "low"}),
    "a deferred tool": (
        {**GO, "tools": [*anthropic_tools(DIAL), *anthropic_tools(PING, defer_loading=True)]},
        {**GO, "tools": tools(DIAL)},
    ),
    "tools that come and go": (
        {
            "tools": [*anthropic_tools(DIAL), *anthropic_tools(PING, defer_loading=True)],
            "messages": [
                *user("Go."),
                system([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "ping"}}]),
                system([{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "set_dial"}}]),
            ],
        },
        {**GO, "tools": tools(PING)},
    ),
}


@pytest.mark.parametrize("dialect", ["qwen3", "harmony"])
@pytest.mark.parametrize("case", SAME_PROMPTS)
def test_a_conversation_gives_chats_prompt_and_is_counted_as_that(speaking, dialect, case):
    api = speaking(dialect)
    body, as_chat = SAME_PROMPTS[case]
    assert prompt_of(api, body) == prompt_of(api, as_chat, None)
    named = {key: value for key, value in body.items() if key not in ("seed", "template_date", "metadata")}
    dated = {"template_date": "2030-01-02"}
    counted = with_sdk(api, lambda sdk: sdk.messages.count_tokens(model="tiny", **named, extra_body=dated))
    assert counted.input_tokens == len(api.source.requests[-1].choices[0].prompt)


@pytest.mark.parametrize("refusal", ["{{ raise_exception('no') }}", ""], ids=["refused", "dropped"])
def test_a_later_system_message_is_the_users_where_the_template_has_no_place_for_it(tiny, refusal):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}" + refusal + "{% else %}"
        "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    )
    api = InProcess(tiny, ScriptedSource(), chat_template=template)
    assert prompt_of(api, {"system": "A", "messages": [*user("B"), system("C")]}) == "[system]A[user]B\nC"


def test_thinking_is_a_switch_for_the_template(tiny):
    api = InProcess(tiny, ScriptedSource(), chat_template="{{ enable_thinking }}.")
    switches = [None, {"type": "adaptive"}, {"type": "disabled"}]
    assert [prompt_of(api, {**GO, "thinking": each}) for each in switches] == [".", "True.", "False."]


def test_thinking_that_is_not_shown_comes_back_in_the_next_prompt(speaking):
    api = speaking("harmony")
    call = "<|channel|>commentary to=functions.ping<|message|>{}<|call|>"
    prompts = []
    for display in ("summarized", "omitted"):
        script(api, f"<|channel|>analysis<|message|>Ping 山.<|end|><|start|>assistant{call}")
        body = {**GO, "tools": anthropic_tools(), "thinking": {"type": "adaptive", "display": display}}
        thinking, use = ask(api, body, stream=True)["content"]
        assert thinking["thinking"] == ("" if display == "omitted" else "Ping 山.")
        answer = user([result("pong", tool_use_id=use["id"])])
        prompts.append(
            prompt_of(api, body | {"messages": [*user("Go."), assistant([thinking, use]), *answer]})
        )
    assert "Ping 山." in prompts[0] == prompts[1]


def test_with_thinking_off_a_model_that_thinks_anyway_gives_only_its_answer(speaking):
    script(api := speaking("harmony"), TRANSCRIPTS["harmony"][0].said)
    reply = ask(api, {**GO, "thinking": {"type": "disabled"}, "output_config": {"effort": "max"}})
    assert TRANSCRIPTS["harmony"][0].reasoning
    assert reply["content"] == [text(TRANSCRIPTS["harmony"][0].content)]


def test_what_cannot_be_honoured_is_left_out_and_named(speaking):
    script(api := speaking("qwen3"), "Yes.")
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
    body = {
        **GO,
        "tools": [search, *anthropic_tools()],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    named = api.post({**body, "context_management": {"edits": []}}, MESSAGES).headers
    assert named["X-Seriatim-Ignored-Fields"] == "tools[0], thinking.budget_tokens, context_management"
    given = api.model.vocabulary.decode(api.source.requests[-1].choices[0].prompt)[0]
    assert given == prompt_of(api, {**GO, "tools": anthropic_tools()})
    demanding = {**body, "tool_choice": {"type": "tool", "name": "web_search"}}
    assert "web_search_20250305" in api.refusal(demanding, MESSAGES)["message"]


def test_each_way_to_stop_has_its_reason(scripted):
    def ending(**fields):
        reply = ask(scripted, {**GO, **fields})
        return reply["stop_reason"], reply.get("stop_sequence"), reply["content"][0]["text"]

    script(scripted, "one. two; three")
    assert ending() == ("end_turn", None, "one. two; three")
    assert ending(stop_sequences=["!", "; "]) == ("stop_sequence", "; ", "one. two")
    assert ending(max_tokens=len(scripted.encode("one."))) == ("max_tokens", None, "one.")
    scripted.source.tokens = scripted.encode("x") * 600
    assert ending(max_tokens=32_000)[0] == "model_context_window_exceeded"


def test_an_aborted_reply_is_a_paused_turn(scripted):
    spoken = scripted.source.events

    async def aborting(reply):
        async for deltas in spoken(reply):
            yield [each._replace(finish_reason="abort") if each.finish_reason else each for each in deltas]

    scripted.source.events = aborting
    script(scripted, "The tide")
    reply = ask(scripted, GO, stream=True)
    assert reply["stop_reason"] == "pause_turn"
    again = {"messages": [*user("Go."), assistant(reply["content"])]}
    assert prompt_of(scripted, again).endswith("assistant\nThe tide")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(f'{{"level": {10**30}}}', {"level": 10**30}), ("{'level': 3}", {"INVALID_JSON": "{'level': 3}"})],
)
def test_a_calls_input_is_never_lost(speaking, arguments, expected):
    api = speaking("harmony")
    script(api, f"<|channel|>commentary to=functions.set_dial<|message|>{arguments}<|call|>")
    for stream in (False, True):
        assert ask(api, {**GO, "tools": anthropic_tools()}, stream)["content"][0]["input"] == expected


def test_a_calls_input_comes_whole_unless_its_tool_is_eager(speaking):
    arguments = f'{{"note": "{"z" * 40}"}}'
    script(api := speaking("qwen3"), hermes(("ping", arguments)))
    for is_eager in (False, True):
        body = {**GO, "tools": anthropic_tools(eager_input_streaming=is_eager), "stream": True}
        deltas = [event.get("delta", {}) for event in events_in(api.post(body, MESSAGES))]
        pieces = [delta["partial_json"] for delta in deltas if "partial_json" in delta]
        assert "".join(pieces) == arguments
        assert len(pieces) > 1
        assert (arguments in pieces) != is_eager


def test_the_packages_own_parsing_gets_an_answer_held_to_its_schema(api):
    class Answer(BaseModel):
        is_tide: bool

    arguments = {"model": "tiny", "max_tokens": 200, "messages": user("Go."), "extra_body": {"seed": 1}}
    reply = with_sdk(api, lambda sdk: sdk.messages.parse(**arguments, output_format=Answer))
    assert isinstance(reply.parsed_output, Answer)


BAD_SCHEMA = {"name": "f", "input_schema": {"type": "array"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user(5)}, "messages[0].content"),
        ({"messages": user([{"type": "audio"}])}, "messages[0].content[0]"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"messages": user([USE])}, "messages[0].content[0].type"),
        ({"messages": user([result("a")])}, "messages[0].content[0].tool_use_id"),
        (
            {"messages": user([{"type": "document", "source": {"type": "base64", "data": "JVBE"}}])},
            "messages[0].content[0].source",
        ),
        (
            {"messages": user([{"type": "image", "source": {"type": "url", "url": "data:,"}}])},
            "messages[0].content[0].source",
        ),
        ({"system": [USE]}, "system[0].type"),
        ({"tools": tools()}, "tools[0]"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tools": anthropic_tools(PING, PING)}, "tools[1].name"),
        (
            {"tools": [{"type": "bash_20250124"}, BAD_SCHEMA], "tool_choice": {"type": "any"}},
            "tools[1].input_schema.type",
        ),
        ({"tools": anthropic_tools(), "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"stop_sequences": [""]}, "stop_sequences[0]"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_field_is_named(speaking, fields, param):
    error = speaking("qwen3").refusal({**GO, **fields}, MESSAGES)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert error["message"].startswith(f"{param}: ")


def test_a_long_prompt_is_refused_in_the_words_that_agents_look_for(scripted):
    body = {"messages": user("山" * 200)}
    count = scripted.post(body, f"{MESSAGES}/count_tokens").json()["input_tokens"]
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 511 maximum"):
        ask(scripted, body)


def test_errors_are_anthropics_before_a_stream_and_inside_it(scripted):
    with pytest.raises(anthropic.NotFoundError) as caught:
        ask(scripted, {**GO, "model": "other"})
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")
    assert caught.value.request_id
    with pytest.raises(anthropic.NotFoundError, match="does not end in /v1"):
        with_sdk(
            scripted, lambda sdk: sdk.messages.count_tokens(model="", messages=[]), base_url="http://a/v1"
        )

    scripted.source.tokens = scripted.encode("The tide")
    scripted.source.error = unavailable("no engine")
    with pytest.raises(anthropic.APIStatusError) as caught:
        ask(scripted, GO, stream=True)
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (200, "overloaded_error")


def test_a_key_is_the_same_tenant_in_either_header(tiny):
    api = InProcess(tiny, ScriptedSource(), api_key=["one", "two"])
    script(api, "Yes.")

    def tenant(**keys):
        with_sdk(api, lambda sdk: sdk.messages.create(model="tiny", max_tokens=5, messages=user("a")), **keys)
        return api.source.requests[-1].tenant

    assert (
        tenant(api_key="one")
        == tenant(default_headers={"Authorization": "Bearer one"})
        != tenant(api_key="two")
    )
    with pytest.raises(anthropic.AuthenticationError) as caught:
        tenant(api_key="three")
    assert caught.value.body["error"]["type"] == "authentication_error"
