"""A history in any server's or proxy's spelling gives the prompt that OpenAI's own spelling gives."""

import pytest

from tests.support.client import user
from tests.support.dialects import DIALECTS, tools
from tests.support.in_process import InProcess, ScriptedSource

CALL = {"name": "ping", "arguments": "{}"}
ASKED = {"role": "assistant", "reasoning": "Easy.", "tool_calls": [{"id": "c", "function": CALL}]}
ANSWERED = {"role": "tool", "tool_call_id": "c", "content": "pong"}


def prompt_of(api, *messages):
    return api.render({"messages": list(messages), "tools": tools(), "template_date": "2030-01-02"})[
        "token_ids"
    ]


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "thinking", "thinking": "Easy."}, {"type": "text", "text": "Red."}],
        [
            {"type": "redacted_thinking", "data": "abc"},
            {"type": "output_text", "text": "Red.", "annotations": []},
        ],
        [{"type": "refusal", "refusal": "Red."}],
        {"type": "text", "text": "Red."},
        ["Red."],
    ],
)
@pytest.mark.parametrize("dialect", ["harmony", "qwen3"])
def test_an_answer_in_parts(speaking, dialect, content):
    api = speaking(dialect)
    question = {"role": "user", "content": [{"type": "input_text", "text": "Colour?"}]}
    given = prompt_of(api, question, {"role": "assistant", "content": content}, *user("Why?"))
    assert given == prompt_of(api, *user("Colour?"), {"role": "assistant", "content": "Red."}, *user("Why?"))


@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        ({"content": [{"type": "thinking", "thinking": "Easy.", "signature": "x"}]}, {"role": "ipython"}),
        ({"reasoning_content": "Easy.", "refusal": None, "annotations": [], "audio": None}, {}),
        ({"thinking": "Easy.", "role": "model"}, {}),
        ({"thinking_blocks": [{"type": "thinking", "thinking": "Easy."}], "images": []}, {}),
        ({"reasoning_details": [{"type": "reasoning.text", "text": "Easy."}]}, {}),
        (
            {"reasoning": "Easy.", "tool_calls": None, "function_call": CALL},
            {"role": "function", "name": "ping", "tool_call_id": None},
        ),
    ],
)
def test_reasoning_a_call_and_its_result(speaking, asked, answered):
    api = speaking("harmony")
    expected = prompt_of(api, *user("Go."), ASKED, ANSWERED)
    assert expected != prompt_of(api, *user("Go."), ASKED | {"reasoning": None}, ANSWERED)
    assert prompt_of(api, *user("Go."), ASKED | {"reasoning": None} | asked, ANSWERED | answered) == expected


def test_the_operator_can_pin_the_date_and_a_request_can_still_give_its_own(checkpoint, speaking):
    model = checkpoint("llama", DIALECTS["harmony"][0])
    pinned = InProcess(model, ScriptedSource(), max_model_len=2048, template_date="2031-05-06")
    free = speaking("harmony")
    body = {"messages": user("Go.")}
    for asked, date in [({}, "2031-05-06"), ({"template_date": "2032-01-01"}, "2032-01-01")]:
        assert (
            pinned.render(body | asked)["token_ids"]
            == free.render(body | {"template_date": date})["token_ids"]
        )
    assert (
        pinned.render(body)["token_ids"] != free.render(body | {"template_date": "2032-01-01"})["token_ids"]
    )
    assert pinned.model.system_fingerprint("") != free.model.system_fingerprint("")


def test_the_servers_template_variables_yield_to_a_requests(tiny):
    template = "{{ greeting }} {{ messages[0].content }}"
    api = InProcess(
        tiny, ScriptedSource(), chat_template=template, default_chat_template_kwargs={"greeting": "Hi"}
    )
    body = {"messages": user("you")}
    assert api.render(body)["token_ids"] == api.encode("Hi you")
    assert api.render(body | {"chat_template_kwargs": {"greeting": "Ho"}})["token_ids"] == api.encode(
        "Ho you"
    )
