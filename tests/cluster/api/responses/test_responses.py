import json

import pytest
from openai.types.responses import Response

from seriatim.cluster.api.responses import service
from seriatim.cluster.protocol.errors import unavailable
from tests.support.client import user
from tests.support.dialects import ANALYSIS, DIAL, FINAL, NEXT, TO_DIAL, dial, script, tools
from tests.support.grammars import closed
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.responses import RESPONSES, essence_of, events_in, final_of, respond, said_in_response

CALLING = f"{ANALYSIS}Turn it.{NEXT}{TO_DIAL}{dial(3)[1]}<|call|>"


def last_prompt(api):
    return api.model.vocabulary.decode(api.source.requests[-1].choices[0].prompt)[0]


def test_it_says_and_counts_what_chat_does(api):
    common = {"seed": 4, "top_k": 30, "stop": ["z"], "top_logprobs": 2}
    chat = api.ask(
        {
            "messages": [{"role": "system", "content": "Be brief."}, *user("Say hi.")],
            "max_tokens": 20,
            "logprobs": True,
            **common,
        }
    )
    body = {"input": "Say hi.", "instructions": "Be brief.", "max_output_tokens": 20, **common}
    whole, streamed = (respond(api, body, stream) for stream in (False, True))
    assert essence_of(whole) == essence_of(streamed)
    (choice,), (item,) = (chat["choices"], whole["output"])
    usage = whole["usage"]
    assert item["content"][0]["text"] == choice["message"]["content"]
    assert item["content"][0]["logprobs"] == [each for each in choice["logprobs"]["content"] if each["bytes"]]
    assert [usage[key] for key in ("input_tokens", "output_tokens", "total_tokens")] == list(
        chat["usage"].values()
    )[:3]
    assert (whole["system_fingerprint"], whole["seed"]) == (chat["system_fingerprint"], 4)


def test_text_format_constrains_the_answer(api):
    schema = closed(ok={"type": "boolean"}, n={"enum": [1], "x-limit": 2**70})
    response = respond(
        api,
        {
            "input": "Go.",
            "seed": 1,
            "text": {"format": {"type": "json_schema", "name": "t", "schema": schema}},
        },
    )
    assert json.loads(said_in_response(response)[0]).keys() == {"ok", "n"}
    assert response["text"]["format"]["schema"]["required"] == ["ok", "n"]


@pytest.mark.parametrize(
    ("before", "text"), [("<think>\nHm.\n</think>\n\n", "One <t two"), ("", " \n <thin air")]
)
def test_logprobs_are_those_of_the_answers_own_tokens(speaking, before, text):
    script(api := speaking("qwen3"), before + text)
    response = respond(
        api, {"input": "Go.", "tools": tools(flat=True), "include": ["message.output_text.logprobs"]}
    )
    (part,) = response["output"][-1]["content"]
    assert b"".join(bytes(each["bytes"]) for each in part["logprobs"]).decode() == part["text"] == text


def test_references_cannot_outgrow_a_body(scripted, monkeypatch):
    script(scripted, "Hi.")
    reference = {"id": respond(scripted, {"input": "Go."})["output"][0]["id"]}
    monkeypatch.setattr(service, "MAX_BODY_BYTES", 1000)
    assert "refers to" in scripted.post({"input": [reference] * 9}, RESPONSES).json()["error"]["message"]


def test_what_a_part_holds_beside_its_text_is_not_stored(scripted):
    script(scripted, "Hi.")
    part = {"type": "input_text", "text": "Go.", "annotations": [2**70]}
    assert respond(scripted, {"input": [{"role": "user", "content": [part]}]})["store"] is True


def test_a_call_cut_short_is_incomplete(speaking):
    length = len(script(api := speaking("harmony"), CALLING)) - 2
    response = respond(
        api, {"input": "Go.", "tools": tools(flat=True), "max_output_tokens": length}, stream=True
    )
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )


def test_three_ways_to_go_on_give_the_same_prompt(speaking):
    script(api := speaking("harmony"), CALLING)
    first = respond(api, {"input": "Set it.", "instructions": "Only this once.", "tools": tools(flat=True)})
    result = {"type": "function_call_output", "call_id": first["output"][1]["call_id"], "output": "set"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    script(api, f"{FINAL}Done.<|return|>")
    prompts = []
    for body in (
        {"input": [*user("Set it."), *first["output"], result]},
        {"input": [*user("Set it."), *references, result]},
        {"input": [result], "previous_response_id": first["id"]},
    ):
        response = api.post(body, RESPONSES)
        assert "X-Seriatim-Ignored-Fields" not in response.headers
        prompts.append(last_prompt(api))
    assert len(set(prompts)) == 1
    assert "Turn it." in prompts[0] and "Only this once." not in prompts[0]
    assert "functions.set_dial to=assistant<|channel|>commentary<|message|>set<|end|>" in prompts[0]

    assert api.request("DELETE", f"{RESPONSES}/{first['id']}").json()["deleted"]
    respond(api, {"input": "Thanks.", "previous_response_id": response.json()["id"]})
    assert all(text in last_prompt(api) for text in ("Set it.", dial(3)[1], "Done.", "Thanks."))
    assert "Turn it." not in last_prompt(api)


def test_it_is_stored_unless_told_not_to_be_and_can_be_deleted(scripted):
    script(scripted, "Hi.")
    for stream in (False, True):
        kept, unkept = (
            respond(scripted, {"input": "Go.", **more}, stream) for more in ({}, {"store": False})
        )
        assert scripted.get(f"{RESPONSES}/{kept['id']}").json() == kept
        assert scripted.get(f"{RESPONSES}/{unkept['id']}").status_code == 404
    assert len(kept["id"]) == len("resp_") + 48
    assert "background" in scripted.get(f"{RESPONSES}/{kept['id']}?stream=true").json()["error"]["message"]
    assert "background" in scripted.post({}, f"{RESPONSES}/{kept['id']}/cancel").json()["error"]["message"]
    assert [scripted.request("DELETE", f"{RESPONSES}/{kept['id']}").status_code for _ in range(2)] == [
        200,
        404,
    ]


def test_the_oldest_expire_by_age_and_by_size(tiny):
    script(
        api := InProcess(tiny, ScriptedSource(), response_store_bytes=7000, response_store_ttl_s=60), "Hi."
    )

    def held():
        return [api.get(f"{RESPONSES}/{each}").status_code == 200 for each in ids]

    ids = []
    for api.now in range(0, 50, 10):
        ids.append(respond(api, {"input": "Go."})["id"])
    assert held() == [False, False, True, True, True]
    api.now = 81
    assert held() == [False, False, False, True, True]
    error = api.post({"input": "On.", "previous_response_id": ids[2]}, RESPONSES)
    assert (error.status_code, error.json()["error"]["param"]) == (404, "previous_response_id")
    assert "expired" in error.json()["error"]["message"]
    assert respond(api, {"input": "Go.", "metadata": {"large": "x" * 7000}})["store"] is False
    assert held() == [False, False, False, True, True]


def test_a_failure_is_an_error_before_the_first_event_and_the_last_event_after_it(scripted):
    scripted.source.error = unavailable("the engine was lost")
    for stream in (False, True):
        assert scripted.post({"input": "Go.", "stream": stream}, RESPONSES).status_code == 503
    scripted.source.tokens = scripted.encode("Half of")
    *events, last = events_in(scripted.post({"input": "Go.", "stream": True}, RESPONSES))
    assert (last["type"], last["sequence_number"]) == ("response.failed", len(events))
    failed = Response.model_validate(last["response"])
    assert (failed.error.message, failed.output_text, failed.output[0].status) == (
        "the engine was lost",
        "Half of",
        "incomplete",
    )


def test_a_model_that_says_nothing_still_gives_a_message(scripted):
    script(scripted, "")
    (item,) = final_of(events_in(scripted.post({"input": "Go.", "stream": True}, RESPONSES)))["output"]
    assert (item["type"], item["content"][0]["text"]) == ("message", "")


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"tools": [{"type": "functoin"}]}, "tools[0]", "functoin"),
        ({"tools": tools(flat=True), "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tools": tools(DIAL)}, "tools[0].name", "required"),
        ({"input": []}, "input", "required"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "web_search_call"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0]",
            "input_file",
        ),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]},
            "input[0].call_id",
            "earlier",
        ),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "no item"),
        ({"input": "la " * 3000}, "input", "context length"),
        ({"max_output_tokens": 9999}, "max_output_tokens", "context length"),
        ({"max_tokens": 5}, "max_tokens", "not supported"),
        ({"reasoning": {"effort": "xhigh"}}, "reasoning.effort", "low, medium, high"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        (
            {
                "text": {"format": {"type": "json_schema", "schema": {"not": {"type": "string"}}}},
                "background": True,
            },
            "text.format.schema",
            "'not'",
        ),
        ({"background": True, "store": False}, "background", "store"),
        ({"truncation": "some"}, "truncation", "'auto'"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"n": 2}, "n", "not supported"),
    ],
)
def test_a_bad_request_is_refused_by_name_before_any_event(speaking, fields, param, said):
    response = speaking("harmony").post({"input": "Go.", "stream": True, **fields}, RESPONSES)
    assert (response.status_code in (400, 404), response.json()["error"]["param"]) == (True, param)
    assert said in response.json()["error"]["message"]


def test_a_bad_query_is_refused_by_name(scripted):
    error = scripted.get(f"{RESPONSES}/resp_1?stream=true&starting_after=soon")
    assert (error.status_code, error.json()["error"]["param"]) == (400, "starting_after")


def prompt_of(api, body):
    api.source.tokens = [70]
    response = respond(api, body)
    assert response["truncation"] == body.get("truncation", "disabled")
    return b"".join(map(api.model.vocabulary.piece, api.source.requests[-1].choices[0].prompt)).decode()


def test_truncation_leaves_an_input_that_fits_as_it_is(scripted):
    assert prompt_of(scripted, {"input": "Hi.", "truncation": "auto"}) == prompt_of(
        scripted, {"input": "Hi."}
    )


def test_truncation_drops_the_oldest_exchanges_whole_and_keeps_the_instructions(scripted):
    turns = [
        {"role": role, "content": f"{role} {number}. " + "Q" * 30}
        for number in range(20)
        for role in ("user", "assistant")
    ]
    body = {"input": turns[:-1], "instructions": "Be brief."}
    assert scripted.refusal(body)["code"] == "context_length_exceeded"
    prompt = prompt_of(scripted, body | {"truncation": "auto"})
    first = next(index for index, turn in enumerate(turns) if turn["content"] in prompt)
    assert turns[first]["role"] == "user"
    assert 0 < first < len(turns) - 2
    assert prompt == prompt_of(scripted, body | {"input": turns[first:-1]})


def test_truncation_keeps_the_end_of_one_message_that_is_too_long(scripted):
    assert "Q the end." in prompt_of(scripted, {"input": "Q" * 900 + " the end.", "truncation": "auto"})
