"""Tools and reasoning under the templates that models publish."""

import json

import pytest

from seriatim.cluster.text.parsers.config import read_parser_config
from seriatim.workers.errors import StartupError
from tests.support import dialects
from tests.support.client import user
from tests.support.dialects import dial, hermes, said_in, script, tools
from tests.support.grammars import closed
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.responses import respond
from tests.support.wheels import published_template

CALLS = [
    {"id": f"c{i}", "type": "function", "function": {"name": "set_dial", "arguments": dial(i)[1]}}
    for i in (1, 2)
]
ROUND_TRIP = [
    *user("Set it."),
    {"role": "assistant", "content": "On it.", "reasoning": "Twice.", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": f"c{i}", "content": f"now {i}"} for i in (1, 2)),
]


@pytest.fixture
def serving(checkpoint):
    def start(template, source=ScriptedSource, **settings):
        folder = checkpoint("llama", dialects.tagged_tokenizer)
        return InProcess(folder, source and source(), chat_template=template, **settings)

    return start


def prompt(api, **body):
    script(api, "ok")
    return api.model.vocabulary.decode(api.ask({"return_token_ids": True, **body})["prompt_token_ids"])[0]


@pytest.mark.parametrize(
    ("name", "reasoning", "calls"),
    [
        ("qwen3", "qwen3", "hermes"),
        ("qwen2_5", None, "hermes"),
        ("qwen3_coder", None, "qwen3_coder"),
        ("deepseek_r1_distill", "qwen3", None),
        ("llama3", None, None),
        ("llama3_1", None, "llama3_json"),
        ("llama3_2", None, "llama3_json"),
        ("smollm2", None, None),
    ],
)
def test_the_parsers_are_told_from_the_template(name, reasoning, calls):
    dialect = read_parser_config(published_template(name), {})
    assert (dialect.reasoning, dialect.tools) == (reasoning, calls)


def test_a_parser_that_cannot_fit_the_model_is_refused(checkpoint, tiny):
    with pytest.raises(
        StartupError, match=r"--tool-call-parser openai reads harmony, but the tokenizer has no <\|start"
    ):
        InProcess(tiny, ScriptedSource(), tool_call_parser="openai")
    with pytest.raises(StartupError, match="--reasoning-parser can only be openai_gptoss"):
        InProcess(checkpoint("llama", dialects.harmony_tokenizer), ScriptedSource(), reasoning_parser="qwen3")


def test_parsers_and_the_automatic_choice_can_be_turned_off(serving):
    template = published_template("qwen3")
    body = {"messages": user("Go.")}
    script(
        api := serving(template, reasoning_parser="none", enable_auto_tool_choice=False),
        "<think>Hm.</think>Yes.",
    )
    assert said_in(reply := api.ask(body))[:2] == ("<think>Hm.</think>Yes.", "")
    assert "--no-enable-auto-tool-choice" in api.post(body | {"tools": tools()}).json()["error"]["message"]
    script(api := serving(template), "Yes.")
    assert api.ask(body)["system_fingerprint"] != reply["system_fingerprint"]


def test_qwen3_sees_its_tools_calls_reasoning_and_results_alike_from_both_endpoints(serving):
    text = prompt(api := serving(published_template("qwen3")), messages=ROUND_TRIP, tools=tools())
    assert json.dumps(tools()[0]) in text
    assert f"<think>\nTwice.\n</think>\n\nOn it.\n{hermes(dial(1), dial(2))}<|im_end|>" in text
    assert "<tool_response>\nnow 2\n</tool_response>" in text
    items = [
        *user("Set it."),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Twice."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        *({"type": "function_call", "call_id": each["id"], **each["function"]} for each in CALLS),
        *({"type": "function_call_output", "call_id": f"c{i}", "output": f"now {i}"} for i in (1, 2)),
    ]
    respond(api, {"input": items, "tools": tools(flat=True)})
    assert api.model.vocabulary.decode(api.source.requests[-1].choices[0].prompt)[0] == text


def test_llama_gets_one_call_a_message(serving):
    text = prompt(serving(published_template("llama3_1")), messages=ROUND_TRIP, tools=tools())
    assert "On it." in text and all(dialects.written(*dial(i), "parameters") in text for i in (1, 2))


def test_what_a_template_would_leave_out_is_written_into_the_text(serving):
    text = prompt(
        serving(published_template("smollm2"), tool_call_parser="hermes"), messages=ROUND_TRIP, tools=tools()
    )
    assert json.dumps(dialects.DIAL) in text and f"On it.\n{hermes(dial(1), dial(2))}" in text
    assert "<|im_start|>user\n<tool_response>\nnow 1\n</tool_response>" in text


def test_a_prompt_that_opens_the_reasoning_is_read_so(serving):
    script(api := serving(published_template("deepseek_r1_distill")), "Hm.\n</think>\n\nYes.")
    assert said_in(api.ask({"messages": user("Go.")}))[:2] == ("Yes.", "Hm.")


@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
@pytest.mark.parametrize(
    "off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}], ids=str
)
def test_with_thinking_off_a_json_answer_is_content(serving, parser, off):
    api = serving(published_template("qwen3"), source=None, reasoning_parser=parser, max_model_len=256)
    body = {
        "messages": user("Is ice cold?"),
        "guided_json": closed(ok={"type": "boolean"}),
        "seed": 1,
        "logit_bias": {"360": 50},
        **off,
    }
    for stream in (False, True):
        content, reasoning, _, _ = said_in(api.ask(body, stream))
        assert (json.loads(content).keys(), reasoning) == ({"ok"}, "")
