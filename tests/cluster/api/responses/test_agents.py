"""Responses as coding agents use it: namespaces, custom and hosted tools, and the list of input items."""

import asyncio
import json

import agents
import openai
import pytest
from openai.types.responses import ResponseItem
from pydantic import TypeAdapter

from seriatim.cluster.api.responses.custom_input import CustomInput
from seriatim.cluster.api.server.http import IGNORED_FIELDS_HEADER
from tests.support.call_formats import xml
from tests.support.client import user
from tests.support.dialects import ANALYSIS, DIAL, NEXT, PING, hermes, script, tools
from tests.support.responses import RESPONSES, respond, said_in_response

NOTE = 'say("a\\b")\n\t山🦉'
PAD = {"type": "custom", "name": "pad", "description": "Write on the pad."}
LINES = {"type": "grammar", "syntax": "lark", "definition": 'start: line+\nline: "+" /.*/ "\\n"'}
PANEL = {"type": "namespace", "name": "panel", "description": "The panel.", "tools": [*tools(flat=True), PAD]}
SEARCH = {"type": "web_search", "external_web_access": False}


def written(name, text):
    return hermes((name, json.dumps({"input": text}, ensure_ascii=False)))


def last_prompt(api):
    return api.model.vocabulary.decode(api.source.requests[-1].choices[0].prompt)[0]


def client_of(api):
    return openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key="unused", http_client=api.session())


@pytest.mark.parametrize(
    ("dialect", "said"),
    [
        ("qwen3", written("pad", NOTE)),
        ("qwen3_coder", xml("pad", input=NOTE)),
        ("gemma4", f'<|tool_call>call:pad{{input:<|"|>{NOTE}<|"|>}}<tool_call|>'),
        (
            "harmony",
            f"{ANALYSIS}{NEXT}<|channel|>commentary to=functions.pad json<|message|>"
            f"{json.dumps({'input': NOTE}, ensure_ascii=False)}<|call|>",
        ),
    ],
    ids=["qwen3", "qwen3_coder", "gemma4", "harmony"],
)
def test_a_custom_call_has_its_input_as_plain_text(speaking, dialect, said):
    tokens = script(api := speaking(dialect), said)
    body = {"input": "Go.", "tools": [PAD]}
    for api.source.group, stream in [(1, True), (7, True), (3, False)]:
        (item,) = respond(api, body, stream)["output"]
        assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "pad", NOTE)
    (item,) = respond(api, body | {"max_output_tokens": len(tokens) - 16}, True)["output"]
    assert item["status"] == "incomplete" and NOTE.startswith(item["input"].rstrip("\ufffd"))


def test_an_input_is_decoded_alike_wherever_it_is_cut():
    arguments = json.dumps({"input": NOTE}, indent=1)
    for cut in range(len(arguments)):
        reader = CustomInput()
        assert reader.feed(arguments[:cut]) + reader.feed(arguments[cut:]) == NOTE


def test_an_input_that_breaks_its_grammar_is_never_passed_as_finished(speaking):
    body = {"input": "Go.", "tools": [PAD | {"format": LINES}]}
    script(api := speaking("qwen3"), written("pad", '+a "b"\n+\n'))
    assert said_in_response(respond(api, body))[2] == [("pad", '+a "b"\n+\n')]
    assert json.dumps(LINES["definition"])[1:-1] in last_prompt(api)
    script(api, written("pad", "+a\nb\n"))
    assert api.post(body).json()["error"]["code"] == "invalid_output"


@pytest.mark.parametrize(
    "choice", [{"name": "pad", "namespace": "panel"}, {"name": "panel.pad"}, {"name": "pad"}]
)
def test_a_model_with_random_weights_is_held_to_the_grammar(speaking, choice):
    pad = PAD | {"format": {"type": "grammar", "syntax": "regex", "definition": r'"\d\n"'}}
    body = {
        "input": "Go.",
        "tools": [PANEL | {"tools": [pad]}],
        "tool_choice": {"type": "custom", **choice},
        "seed": 1,
    }
    (item,) = respond(speaking("granite", scripted=False), body)["output"]
    assert (item["namespace"], item["name"]) == ("panel", "pad")
    assert item["input"] in [f'"{digit}\n"' for digit in range(10)]


def test_calls_come_back_under_their_namespace_and_can_be_sent_again(speaking):
    said = f"<think>Hm.</think>\n\n{hermes(('panel__ping', '{}'), ('ping', '{}'))}\n"
    said += written("panel__pad", NOTE)
    script(api := speaking("qwen3"), said)
    body = {"tools": [PANEL, *tools(PING, flat=True)]}
    first = respond(api, body | {"input": "Go."}, stream=True)
    calls = first["output"][1:]
    assert [(each.get("namespace"), each["name"]) for each in calls] == [
        ("panel", "ping"),
        (None, "ping"),
        ("panel", "pad"),
    ]
    assert "The panel." in last_prompt(api)

    outputs = [
        {"type": f"{each['type']}_output", "call_id": each["call_id"], "output": "Done."} for each in calls
    ]
    references = [{"id": each["id"]} for each in first["output"]]
    prompts = set()
    for fields in (
        {"input": [*user("Go."), *first["output"], *outputs]},
        {"input": [*user("Go."), *references, *outputs]},
        {"input": outputs, "previous_response_id": first["id"]},
    ):
        respond(api, body | fields)
        prompts.add(last_prompt(api))
    (prompt,) = prompts
    assert said.partition("\n\n")[2] in prompt and prompt.count("Done.") == 3


def test_tools_in_the_input_are_offered_then_and_later(speaking):
    script(api := speaking("qwen3"), written("pad", "x"))
    space = PANEL | {"name": "functions", "tools": [PAD | {"format": {"type": "text"}}]}
    item = {"type": "additional_tools", "role": "developer", "tools": [space, SEARCH]}
    reply = api.post({"input": [item, *user("Go.")]})
    assert reply.headers[IGNORED_FIELDS_HEADER] == "input[0].tools[1].web_search"
    for response in (
        reply.json(),
        respond(api, {"input": "Again.", "previous_response_id": reply.json()["id"]}),
    ):
        assert [(each["namespace"], each["input"]) for each in response["output"]] == [("functions", "x")]


def test_a_hosted_tool_is_left_out_and_named(speaking):
    script(api := speaking("qwen3"), "Hi.")
    respond(api, {"input": "Go.", "tools": tools(DIAL, flat=True)})
    expected = last_prompt(api)
    hosted = [SEARCH, {"type": "mcp", "server_label": "a", "authorization": "secret"}]
    allowed = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "mcp"}, {"type": "function", "name": "set_dial"}],
    }
    for choice in ("auto", allowed):
        body = {"input": "Go.", "tools": [*hosted, *tools(DIAL, flat=True)], "tool_choice": choice}
        reply = api.post(body | {"client_metadata": {"turn_id": "1"}})
        assert reply.headers[IGNORED_FIELDS_HEADER] == "tools[0].web_search, tools[1].mcp"
        assert said_in_response(reply.json())[0] == "Hi." and "secret" not in reply.text
        assert last_prompt(api) == expected


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"tools": [SEARCH, PAD], "tool_choice": {"type": "web_search"}}, "tool_choice", "'web_search'"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice", "runs no tools"),
        (
            {
                "tools": [SEARCH, PAD],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]},
            },
            "tool_choice",
            "'web_search'",
        ),
        ({"tools": [PAD], "tool_choice": {"type": "custom", "name": "pen"}}, "tool_choice", "'pen'"),
        ({"tools": [{"type": "custom"}]}, "tools[0].name", "required"),
        ({"tools": [{"type": ["custom"]}]}, "tools[0]", "not known"),
        ({"tools": [7]}, "tools[0]", "dictionary"),
        ({"tools": [PAD | {"format": {"type": "grammar"}}]}, "tools[0].format", "syntax and definition"),
        ({"tools": [PAD | {"format": LINES | {"definition": "start: a"}}]}, "tools", "at tools[0].format"),
        ({"tools": [PANEL | {"tools": [PANEL]}]}, "tools[0].tools[0]", "only function and custom"),
        ({"tools": [PANEL, PAD | {"name": "panel__pad"}]}, "tools[1].name", "earlier tool"),
        ({"tools": [PANEL] * 200}, "tools", "limit is 512"),
        (
            {"input": [{"type": "custom_tool_call", "call_id": "c", "name": "pad"}]},
            "input[0].input",
            "required",
        ),
        ({"text": {"verbosity": "terse"}}, "text.verbosity", "'low'"),
    ],
)
def test_bad_tools_are_refused_by_name(speaking, fields, param, said):
    error = speaking("qwen3").refusal({"input": "Go.", **fields})
    assert error["param"] == param and said in error["message"]


def test_verbosity_is_an_instruction(speaking):
    script(api := speaking("qwen3"), "Hi.")
    prompts = {}
    for level in (None, "medium", "low", "high"):
        response = respond(api, {"input": "Go.", "instructions": "Help.", "text": {"verbosity": level}})
        assert response["text"]["verbosity"] == (level or "medium")
        prompts[level] = last_prompt(api)
    assert prompts[None] == prompts["medium"] != prompts["high"]
    assert "Help.\n\nKeep your answers brief.<|im_end|>" in prompts["low"]


def test_a_choice_that_the_server_ends_is_incomplete(speaking, monkeypatch):
    script(api := speaking("qwen3"), "One, two, three.")
    events = api.source.events

    async def aborted(reply):
        yield await anext(events(reply))
        yield [pipeline.abort() for pipeline in reply._pipelines]

    monkeypatch.setattr(api.source, "events", aborted)
    response = respond(api, {"input": "Go."}, stream=True)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": None})
    assert [item["status"] for item in response["output"]] == ["incomplete"]


def test_input_items_are_listed_in_pages_and_in_openais_types(speaking):
    script(api := speaking("qwen3"), f"<think>Hm.</think>\n\nOn it.{written('pad', NOTE)}")
    first = respond(api, {"input": [{"id": "mine", **each} for each in user("Go.") * 2], "tools": [PAD]})
    output = {"type": "custom_tool_call_output", "call_id": first["output"][-1]["call_id"], "output": "Done."}
    second = respond(api, {"input": [output], "previous_response_id": first["id"], "tools": [PAD]})

    async def listed(**options):
        async with client_of(api) as client:
            return [
                item.to_dict() async for item in client.responses.input_items.list(second["id"], **options)
            ]

    items = asyncio.run(listed(order="asc", limit=4))
    assert items[::-1] == asyncio.run(listed())
    TypeAdapter(list[ResponseItem]).validate_python(items)
    assert items[0]["id"] == "mine" and items[0]["content"] == [{"type": "input_text", "text": "Go."}]
    assert len({item["id"] for item in items}) == 6
    assert items[2:5] == first["output"] and items[5].items() >= output.items()
    for query, status in [("?after=none", 400), ("?limit=0", 400), ("?order=up", 400)]:
        assert api.get(f"{RESPONSES}/{second['id']}/input_items{query}").status_code == status
    assert api.get(f"{RESPONSES}/resp_gone/input_items").status_code == 404


@pytest.mark.parametrize("streamed", [False, True])
def test_through_openai_agents(speaking, streamed):
    agents.set_tracing_disabled(True)  # Or it would send each run to OpenAI.
    script(
        api := speaking("qwen3"),
        f"<think>Hm.</think>\n\n{hermes(('panel__turn', '{}'))}\n{written('pad', '+a' + chr(10))}",
    )
    done = []

    @agents.function_tool
    def turn() -> str:
        done.append("turn")
        return "Turned."

    async def write(context, text):
        done.append(text)
        script(api, "All done.")
        return "Written."

    pad = agents.CustomTool(name="pad", description="A pad.", on_invoke_tool=write, format=LINES)
    panel = agents.tool_namespace(name="panel", description="The panel.", tools=[turn])

    async def run():
        async with client_of(api) as client:
            model = agents.OpenAIResponsesModel("tiny", client)
            agent = agents.Agent("Operator", tools=[*panel, pad, agents.WebSearchTool()], model=model)
            if not streamed:
                return await agents.Runner.run(agent, "Go.")
            result = agents.Runner.run_streamed(agent, "Go.")
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == "All done."
    assert sorted(done) == ["+a\n", "turn"]
    assert "Turned." in last_prompt(api) and "Written." in last_prompt(api)
