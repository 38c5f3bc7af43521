"""The newer families under their published templates: which parsers they get, and what their prompts hold."""

import json

import pytest

from seriatim.cluster.text.parsers.config import read_parser_config
from tests.support.call_formats import PING, dial_with, families_tokenizer, xml
from tests.support.client import user
from tests.support.dialects import said_in, script, tools
from tests.support.grammars import closed
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.responses import respond
from tests.support.wheels import published_template

DEEPSEEK = "DeepseekV3ForCausalLM"
# Each template's architecture, and the parsers that it should get.
FAMILIES = {
    "qwen3_coder": ("Qwen3MoeForCausalLM", None, "qwen3_coder"),
    "qwen3_5_think": ("Qwen3_5ForConditionalGeneration", "qwen3", "qwen3_coder"),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", None, "hermes"),
    "glm4moe": ("Glm4MoeForCausalLM", "glm45", "glm45"),
    "glm4_7": ("Glm4MoeForCausalLM", "glm47", "glm47"),
    "gemma3": ("Gemma3ForCausalLM", None, "pythonic"),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4", "gemma4"),
    "gemma4_v10": ("Gemma4ForConditionalGeneration", "gemma4", "gemma4"),
    "olmo3_instruct": ("Olmo3ForCausalLM", None, "olmo3"),
    "olmo3_think": ("Olmo3ForCausalLM", "olmo3", "olmo3"),
    "phi4_mini": ("Phi3ForCausalLM", None, "phi4_mini_json"),
    "mistral_medium_3_5": ("MistralForCausalLM", "mistral", "mistral"),
    "deepseekv3_v3": (DEEPSEEK, None, "deepseek_v3"),
    "deepseekv3_v4": (DEEPSEEK, None, "deepseek_v3"),
    "deepseekv3_v5": (DEEPSEEK, "deepseek_v3", "deepseek_v31"),
}
NOTE = {"name": "note", "description": "Keep a note.", "parameters": closed(n={"type": "integer"})}
CALLS = [("note", {"n": 1, "text": "a b"}), ("note", {"n": 2})]


def history(arguments=None):
    """As a coding agent sends it, with two messages of instructions and two from the user."""
    calls = [
        {"id": f"call_{i}", "function": {"name": name, "arguments": arguments or json.dumps(given)}}
        for i, (name, given) in enumerate(CALLS)
    ]
    return [
        *({"role": "developer", "content": text} for text in ("Rule one.", "Rule two.")),
        *user("The context."),
        *user("The task."),
        {"role": "assistant", "content": None, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": f"call_{i}", "content": f"Result {i}."} for i in (0, 1)),
    ]


@pytest.fixture
def serving(checkpoint):
    def start(template, reasoning=None, calls=None):
        if template in FAMILIES:
            _, reasoning, calls = FAMILIES[template]
            template = "{% set bos_token = '' %}" + published_template(template)
        parsers = {"reasoning_parser": reasoning or "none", "tool_call_parser": calls}
        folder = checkpoint("llama", families_tokenizer)
        api = InProcess(folder, ScriptedSource(), chat_template=template, max_model_len=4096, **parsers)
        script(api, "ok")
        return api

    return start


def prompt_ids(api, **body):
    return api.ask({"return_token_ids": True, **body})["prompt_token_ids"]


def prompt(api, **body):
    return api.model.vocabulary.decode(prompt_ids(api, **body))[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_parsers_are_told_from_the_model(name):
    architecture, *expected = FAMILIES[name]
    parsers = read_parser_config(published_template(name), {}, architecture=architecture)
    assert [parsers.reasoning, parsers.tools] == expected


@pytest.mark.parametrize(
    ("template", "tokens", "architecture", "reasoning", "calls"),
    [
        ('{{ "[TOOL_CALLS] [" }}', ["[TOOL_CALLS]"], "MistralForCausalLM", None, "mistral_spaced_list"),
        ('{{ "[TOOL_CALLS][" }}', ["[TOOL_CALLS]"], "MistralForCausalLM", None, "mistral_list"),
        ("Reworded.", ["[TOOL_CALLS]", "[ARGS]", "[/THINK]"], "MistralForCausalLM", "mistral", "mistral"),
        ("<|tool_calls_section_begin|>", [], DEEPSEEK, None, "kimi_k2"),
        ("<think><|tool_calls_section_begin|>", [], DEEPSEEK, "kimi_k2", "kimi_k2"),
        ("<|user|>", [], "Olmo2ForCausalLM", None, "olmo3"),
        ("</think><｜tool▁calls▁begin｜>", [], "Qwen2ForCausalLM", "qwen3", None),
    ],
)
def test_a_template_that_shows_little_is_enough(template, tokens, architecture, reasoning, calls):
    parsers = read_parser_config(template, dict.fromkeys(tokens, 0), architecture=architecture)
    assert (parsers.reasoning, parsers.tools) == (reasoning, calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_agents_history_is_all_in_the_prompt_with_calls_as_the_model_writes_them(serving, name):
    text = prompt(api := serving(name), messages=history(), tools=tools(NOTE))
    said = ["Rule one.", "Rule two.", "The context.", "The task.", "Result 0.", "Result 1."]
    assert sorted(said, key=text.index) == said and "Keep a note." in text
    assert api.model.parsers.calls.write(CALLS) in text
    assert "broken" in prompt(api, messages=history('{"broken'), tools=tools(NOTE))


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe", "gemma4", "deepseekv3_v3", "mistral_medium_3_5"])
def test_no_text_of_a_request_becomes_a_marker_or_a_control_token(serving, name):
    api = serving(name)
    own = [each for each in api.model.parsers.calls.markers if each in api.model.parsers.markers]
    control = ["<|im_end|>", *own, *["<｜User｜>"] * ("deepseek" in name)]

    def counts(text, key, unclosed):
        schema = {"type": "object", "properties": {unclosed: {"type": "string", key: text}}}
        messages = [*history(json.dumps({unclosed: text})), *user(text)]
        ids = prompt_ids(api, messages=messages, tools=tools(NOTE | {"parameters": schema}))
        assert text in api.model.vocabulary.decode(ids)[0]
        return [ids.count(api.model.tokenizer.added_tokens[each]) for each in control]

    assert counts("".join(control), "|im_end|", "<|im_end|") == counts("plain", "a", "b")


@pytest.mark.parametrize(
    ("parser", "expected"),
    [("kimi_k2", "functions.note:0 functions.note:1 "), ("mistral", "call00000 call00001 ")],
)
def test_earlier_calls_get_the_ids_that_the_model_knows(serving, parser, expected):
    template = (
        "{% for m in messages %}{% for call in m.tool_calls %}{{ call.id }} {% endfor %}"
        "{% if m.role == 'tool' %}{{ m.tool_call_id }} {% endif %}{% endfor %}|"
        "{{ messages | map(attribute='tool_calls', default=[]) | list | tojson }}"
    )
    assert prompt(serving(template, calls=parser), messages=history()).partition("|")[0] == expected * 2


@pytest.mark.parametrize(
    "on",
    [
        {"reasoning_effort": "high"},
        *({"chat_template_kwargs": {each: True}} for each in ("thinking", "enable_thinking")),
    ],
)
def test_deepseek_thinks_when_it_is_asked_to_in_any_spelling(serving, on):
    script(api := serving("deepseekv3_v5"), "Hm.</think>Yes.")
    assert said_in(api.ask({"messages": user("Go."), **on}))[:2] == ("Yes.", "Hm.")
    assert prompt(api, messages=user("Go.")).endswith("</think>")


def test_gemma_goes_on_thinking_after_a_result(serving):
    script(api := serving("gemma4_v10"), "Hm.\n<channel|>Yes.")
    reply = api.ask({"messages": history(), "tools": tools(NOTE), "reasoning_effort": "low"})
    assert said_in(reply)[:2] == ("Yes.", "Hm.")


def test_a_value_between_tags_gets_the_type_that_its_schema_gives(serving):
    kinds = {
        "text": ({"type": "string"}, "007", "007"),
        "number": ({"type": "number"}, " 1.5", 1.5),
        "flag": ({"type": "boolean"}, "True", True),
        "optional": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        "digits": ({"type": ["string", "null"]}, "12", "12"),
        "named": ({"$ref": "#/$defs/id"}, "12", "12"),
        "looped": ({"$ref": "#/properties/looped"}, "NaN", "NaN"),
        "edits": ({"type": "array"}, '["a\\"</parameter>"]', ['a"</parameter>']),
        "broken": ({"type": "array"}, '["a]', '["a]'),
    }
    schema = closed(**{key: each[0] for key, each in kinds.items()}) | {"$defs": {"id": {"enum": ["12"]}}}
    said = xml("set_dial", **{key: each[1] for key, each in kinds.items()})
    script(api := serving("qwen3_coder"), said + xml("ping"))
    given = tools({"name": "set_dial", "parameters": schema}, {"name": "ping"}, flat=True)
    output = respond(api, {"input": "Go.", "tools": given}, stream=True)["output"]
    expected = dial_with(**{key: each[2] for key, each in kinds.items()})
    assert [(item["name"], item["arguments"]) for item in output] == [expected, PING]
