"""Enforcement, on models with random weights, which would never call anything rightly on their own."""

import json
import re

import jsonschema
import pytest

from seriatim.cluster.text.parsers.config import read_parser_config
from tests.support.call_formats import FAMILY_DIALECTS, FAMILY_TRANSCRIPTS
from tests.support.client import user
from tests.support.dialects import (
    ANALYSIS,
    DIAL,
    DIALECTS,
    FINAL,
    FUNCTIONS,
    NEXT,
    THREE,
    TRANSCRIPTS,
    dial,
    hermes,
    said_in,
    script,
    tools,
)
from tests.support.grammars import closed
from tests.support.responses import respond, said_in_response

SCHEMAS = {each["name"]: each["parameters"] for each in FUNCTIONS}
OK = closed(ok={"type": "boolean"})
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": OK}}}
SPREAD_EBNF = r"""root ::= "\u5c71" a.b{2,} "\U0001F989\e"  # A comment.
    | Start
a.b ::= [\-/"]
Start ::= "<" (Start | ">")"""


def ask(api, **fields):
    """Several samples. Markers are made likely, so that free text is short and calls are tried."""
    ids = [*api.model.parsers.markers.values(), *api.model.eos_token_ids]
    body = {
        "messages": user("Go."),
        "n": 12,
        "seed": 1,
        "max_tokens": 300,
        "logit_bias": dict.fromkeys(ids, 4),
    }
    reply = api.ask(body | fields)
    return [said for index in range(12) if (said := said_in(reply, index))[-1] != "length"]


def check_calls(samples, is_named=False):
    for _, _, calls, finish in samples:
        assert finish == ("tool_calls" if calls and not is_named else "stop")
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])


@pytest.fixture(
    params=[each for each in DIALECTS if each != "qwen3, spelt out"]
    + [pytest.param(each, marks=pytest.mark.long) for each in FAMILY_DIALECTS if each != "pythonic"]
)
def model(request, speaking):
    return speaking(request.param, scripted=False)


def test_a_required_call_is_made(model):
    check_calls(samples := ask(model, tools=tools(), tool_choice="required"))
    assert len(samples) > 6 and all(calls and not content for content, _, calls, _ in samples)
    assert {name for _, _, calls, _ in samples for name, _ in calls} == set(SCHEMAS)
    assert any(reasoning for _, reasoning, _, _ in samples) == bool(model.model.parsers.reasoning)


@pytest.mark.parametrize(
    "choice",
    [
        {"tool_choice": {"type": "function", "function": {"name": "set_dial"}}},
        {
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": tools({"name": "set_dial"})},
            },
            "parallel_tool_calls": False,
        },
    ],
    ids=["named", "allowed"],
)
def test_a_named_call_is_made_once(model, choice):
    check_calls(samples := ask(model, tools=tools(), **choice), choice["tool_choice"]["type"] == "function")
    assert {tuple(name for name, _ in calls) for _, _, calls, _ in samples} == {("set_dial",)}


def test_strict_calls_are_right_and_text_stays_free(model):
    check_calls(samples := ask(model, tools=tools(strict=True)))
    if model.model.parsers.tools in FAMILY_DIALECTS:  # These weights seldom open some of their calls.
        bias = dict.fromkeys(model.model.parsers.markers.values(), 9) | dict.fromkeys(
            model.model.eos_token_ids, 5
        )
        check_calls(samples := samples + ask(model, tools=tools(strict=True), logit_bias=bias))
    assert any(calls for _, _, calls, _ in samples) and any(content for content, *_ in samples)


def test_a_schema_binds_the_answer_and_leaves_reasoning_and_calls_free(model):
    for given in ({}, {"tools": tools(strict=True)}):
        check_calls(samples := ask(model, **FORMAT, **given))
        answers = [json.loads(content) for content, _, calls, _ in samples if not calls]
        assert {answer["ok"] for answer in answers} <= {True, False} and (answers or given)
        assert any(calls for _, _, calls, _ in samples) == bool(given)
        assert any(reasoning for _, reasoning, _, _ in samples) == bool(model.model.parsers.reasoning)


@pytest.mark.parametrize("dialect", ["harmony", "r1"])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"guided_regex": r"\n[a-c]{2}"}, r"\n[a-c]{2}"),
        ({"guided_choice": ["maple", "山"]}, "maple|山"),
        ({"guided_grammar": 'root ::= "(" [0-9] ")"'}, r"\(\d\)"),
        ({"guided_grammar": SPREAD_EBNF}, r'山[-/"]{2,}🦉\x1b|(<)+>'),
        ({"guided_grammar": 'start: "<" TEXT ">"\nTEXT: /[xy]/'}, "<[xy]>"),
        ({"structural_tag": {"format": {"type": "const_string", "value": "fixed"}}}, "fixed"),
    ],
    ids=["regex", "choice", "ebnf", "spread ebnf", "lark", "tag"],
)
def test_every_kind_of_constraint_follows_the_reasoning(speaking, dialect, constraint, pattern):
    samples = ask(speaking(dialect, scripted=False), **constraint)
    assert any(reasoning for _, reasoning, _, _ in samples)
    assert all(re.fullmatch(pattern, content) for content, *_ in samples)


def test_a_grammar_that_spells_the_markers_frames_the_whole_reply(speaking):
    samples = ask(
        speaking("qwen3", scripted=False),
        guided_grammar='root ::= "<think>" "Hm." "</think>" "Yes."',
        logit_bias={"360": 50, "361": 50},
    )
    assert samples == [("Yes.", "Hm.", [], "stop")] * 12


def test_a_model_with_no_format_of_its_own_can_be_made_to_call(api):
    body = {
        "messages": user("Go."),
        "tools": tools(DIAL),
        "max_tokens": 120,
        "seed": 2,
        "parallel_tool_calls": False,
    }
    check_calls([said := said_in(api.ask(body | {"tool_choice": "required"}))])
    assert len(said[2]) == 1
    assert said_in(api.ask(body | {"tool_choice": "required", "max_tokens": 43}))[-1] == "length"
    assert "--tool-call-parser" in api.post(body).json()["error"]["message"]
    flat = {
        "input": "Go.",
        "tools": tools(DIAL, flat=True),
        "tool_choice": {"type": "function", "name": "set_dial"},
        "seed": 2,
    }
    assert said_in_response(respond(api, flat)) == said


@pytest.mark.parametrize(
    ("dialect", "index"),
    [
        ("harmony", 1),
        ("harmony", 2),
        ("qwen3", 4),
        ("qwen3, spelt out", 2),
        ("qwen3, spelt out", 4),
        ("llama", 1),
        ("llama", 4),
        ("granite", 0),
        ("granite", 2),
        *((dialect, 0) for dialect in FAMILY_DIALECTS),
    ],
)
def test_the_grammar_takes_what_models_write_of_their_own_accord(speaking, dialect, index):
    """The final check replays it. One tool is strict, which puts the other's calls under the grammar too."""
    api = speaking(dialect)
    transcript = (TRANSCRIPTS | FAMILY_TRANSCRIPTS)[dialect][index]
    script(api, transcript.said.replace("</think><tool_call>", "</think>\n\n<tool_call>"))
    reply = api.post({"messages": user("Go."), "tools": [*tools(DIAL), *tools(FUNCTIONS[1], strict=True)]})
    assert said_in(reply.json())[:3] == (transcript.content, transcript.reasoning, transcript.calls)


@pytest.mark.parametrize(
    ("said", "status"),
    [
        ('\n{"type": "function", "name": "ping", "parameters": {}}', 200),
        ('{"id": "7", "name": "Ada"}', 200),
        ('{"id": "7", "name": "set_dial", "parameters": {"level": 77}}', 500),
    ],
)
def test_only_what_would_be_read_as_a_call_is_held_to_a_strict_tool(speaking, said, status):
    script(api := speaking("llama"), said)
    assert api.post({"messages": user("Go."), "tools": tools(strict=True)}).status_code == status


def test_a_call_inside_a_constrained_answer_is_its_text(speaking):
    script(api := speaking("qwen3, spelt out"), said := f"See {hermes(dial(77))}")
    reply = api.ask({"messages": user("Go."), "tools": tools(strict=True), "guided_regex": "See(?s:.*)"})
    assert said_in(reply) == (said, "", [], "stop")


def test_a_stop_inside_a_marker_repeats_nothing(speaking):
    script(api := speaking("qwen3"), "One <tool_call>")
    assert said_in(api.ask({"messages": user("Go."), "stop": "call"}))[0] == "One <tool_"


def test_a_cut_in_a_calls_header_leaves_no_text(speaking):
    api = speaking("harmony")
    for transcript in TRANSCRIPTS["harmony"][1:3]:
        for length in range(1, len(script(api, transcript.said))):
            content = said_in(api.ask({"messages": user("Go."), "tools": tools(), "max_tokens": length}))[0]
            assert transcript.content.startswith(content)


def test_any_object_can_follow_the_reasoning(speaking):
    api = speaking("r1", scripted=False)
    bias = dict.fromkeys([*api.model.parsers.markers.values(), *api.encode("}"), *api.encode('"')], 5)
    samples = ask(api, response_format={"type": "json_object"}, logit_bias=bias)
    assert {type(json.loads(content)) for content, *_ in samples} == {dict}
    assert any(reasoning for _, reasoning, _, _ in samples)


def test_harmony_at_random_is_never_an_error(speaking):
    api = speaking("harmony", scripted=False)
    bias = dict.fromkeys(api.model.parsers.markers.values(), 5)
    body = {
        "messages": user("Go."),
        "tools": tools(),
        "temperature": 2,
        "n": 64,
        "seed": 1,
        "logit_bias": bias,
    }
    whole, streamed = (api.ask(body | {"max_tokens": 60}, stream) for stream in (False, True))
    assert [said_in(whole, i) for i in range(64)] == [said_in(streamed, i) for i in range(64)]


def test_a_call_that_breaks_its_schema_is_never_passed_as_finished(speaking):
    script(api := speaking("qwen3"), hermes(dial(77)))
    response = api.post({"messages": user("Go."), "tools": tools(strict=True)})
    assert (response.status_code, response.json()["error"]["code"]) == (500, "invalid_output")


@pytest.mark.parametrize("dialect", ["harmony", "qwen3", "llama", "granite"])
def test_without_parallel_calls_a_reply_ends_at_its_first(speaking, dialect):
    api = speaking(dialect)
    body = {"messages": user("Go."), "tools": tools(), "parallel_tool_calls": False}
    tokens = script(api, next(each.said for each in TRANSCRIPTS[dialect] if each.calls == THREE))
    for api.source.group, stream in [(1, True), (500, False)]:
        reply = api.ask(body, stream)
        assert said_in(reply) == ("", "", THREE[:1], "tool_calls")
        assert reply["usage"]["completion_tokens"] < len(tokens) / 2


def test_with_the_choice_none_tools_are_not_shown_and_no_call_is_read(speaking):
    script(api := speaking("qwen3"), hermes(dial(1)))
    plain, hidden = (
        api.ask({"messages": user("Go."), **more}) for more in ({}, {"tools": tools(), "tool_choice": "none"})
    )
    assert said_in(hidden) == (hermes(dial(1)), "", [], "stop")
    assert hidden["usage"] == plain["usage"]


def test_reasoning_is_counted_and_can_be_left_out(speaking):
    script(api := speaking("qwen3"), "<think>a.b</think>cd")
    body = {"messages": user("Go.")}
    for stream in (False, True):
        assert api.ask(body, stream)["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}
        assert said_in(api.ask(body | {"include_reasoning": False}, stream))[:2] == ("cd", "")
        stopped = api.ask(body | {"stop": "."}, stream)
        assert said_in(stopped) == ("", "a", [], "stop")
        assert (
            stopped["usage"]["completion_tokens_details"]["reasoning_tokens"]
            == stopped["usage"]["completion_tokens"]
            == 2
        )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("dialect", "said"),
    [("qwen3", "<think>ЖЖ</think>cd"), ("harmony", f"{ANALYSIS}ЖЖ{NEXT}{FINAL}cd<|return|>")],
)
def test_reasoning_that_is_left_out_is_in_no_field_of_either_endpoint(speaking, dialect, said, stream):
    script(api := speaking(dialect), said)
    secret = set(api.encode("Ж"))
    body = {"messages": user("Go."), "logprobs": True, "return_token_ids": True}
    assert secret <= set(api.ask(body, stream)["choices"][0]["token_ids"])

    (choice,) = api.ask(body | {"include_reasoning": False}, stream)["choices"]
    assert set(api.encode("cd")) <= set(choice["token_ids"])
    assert not secret & set(choice["token_ids"])
    assert bytes(byte for each in choice["logprobs"]["content"] for byte in each["bytes"]) == b"cd"

    response = respond(api, {"input": "Go.", "include_reasoning": False, "top_logprobs": 1}, stream)
    assert [item["type"] for item in response["output"]] == ["message"]
    assert "Ж" not in repr(response)
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] >= 4


def test_a_call_in_reasoning_that_was_cut_short_is_only_a_draft(speaking):
    tokens = script(api := speaking("qwen3"), f"<think>Perhaps {hermes(dial(1))} or")
    reply = api.ask({"messages": user("Go."), "tools": tools(), "max_tokens": len(tokens) - 1})
    assert said_in(reply) == ("", f"Perhaps {hermes(dial(1))} or", [], "length")


@pytest.mark.parametrize(
    ("template", "tokens", "reasoning", "calls"),
    [
        ("It names no marker.", ["<tool_call>", "</tool_call>"], None, "hermes"),
        ("Reworded.", ["<think>", "</think>", "<tool_call>", "</tool_call>"], "qwen3", "hermes"),
        ("Reworded.", ["<|python_tag|>"], None, "llama3_json"),
        ("<|tool_call|>", ["<tool_call>", "<|tool_call|>"], None, "granite"),
        ("<tool_call><function=", ["<tool_call>"], None, None),
        ("Plain.", [], None, None),
    ],
    ids=["Qwen2.5-VL", "a Qwen3 fine-tune", "a Llama fine-tune", "Granite", "XML calls", "none"],
)
def test_parsers_are_told_from_the_template_or_else_the_tokens(template, tokens, reasoning, calls):
    dialect = read_parser_config(template, {token: index for index, token in enumerate(tokens)})
    assert (dialect.reasoning, dialect.tools) == (reasoning, calls)


def test_a_marker_spelt_in_ordinary_tokens_is_text(speaking):
    api = speaking("harmony")
    spelt = [token for char in "<|end|><|return|>" for token in api.encode(char)]
    api.source.tokens = [*api.encode(f"{ANALYSIS}Hm.{NEXT}{FINAL}"), *spelt, *api.encode("<|return|>")]
    assert said_in(api.ask({"messages": user("Go.")})) == ("<|end|><|return|>", "Hm.", [], "stop")


def test_a_completion_is_not_parsed_and_keeps_its_schema(speaking):
    (choice,) = speaking("r1", scripted=False).ask(
        {"prompt": "A status:", "max_tokens": 200, "seed": 1, **FORMAT}
    )["choices"]
    jsonschema.validate(json.loads(choice["text"]), OK)


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0]", "'custom' is not supported"),
        ({"tools": tools({"name": 'a"b'})}, "tools[0].function.name", "pattern"),
        ({"tools": tools(DIAL, DIAL)}, "tools[1].function.name", "earlier tool"),
        (
            {"tools": tools(), "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
            "'x'",
        ),
        ({"tools": tools(), "tool_choice": {"type": "function"}}, "tool_choice", "names no function"),
        ({"tools": tools(), "tool_choice": "always"}, "tool_choice", "'required'"),
        (
            {"tools": tools({"name": "f", "parameters": {"type": "array"}}, strict=True)},
            "tools[0].function.parameters.type",
            "object",
        ),
        (
            {
                "tools": tools(
                    {"name": "f", "parameters": closed(a={"type": "array", "uniqueItems": True})}, strict=True
                )
            },
            "tools",
            "'uniqueItems' at tools[0].function.parameters#/properties/a",
        ),
        ({"reasoning_effort": "minimal"}, "reasoning_effort", "low, medium, high"),
        (
            {"messages": [{"role": "tool", "content": "3", "tool_call_id": "x"}]},
            "messages[0].tool_call_id",
            "earlier call",
        ),
        ({"continue_final_message": True}, "continue_final_message", "assistant's message"),
    ],
)
def test_bad_tools_are_refused_by_name(speaking, fields, param, said):
    response = speaking("harmony").post({"messages": user("Go."), **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert said in response.json()["error"]["message"]
