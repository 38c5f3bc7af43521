import pytest
from pydantic import ValidationError

from seriatim.cluster import CompletionRequest
from seriatim.cluster.api.inputs.parsing import parse
from tests.support.bad_requests import BAD_REQUESTS
from tests.support.client import CHAT, COMPLETIONS, user


@pytest.mark.parametrize(("body", "field"), BAD_REQUESTS, ids=[field for _, field in BAD_REQUESTS])
def test_a_bad_field_is_named_before_any_stream_starts(scripted, body, field):
    for stream in (False, True):
        response = scripted.post({**body, "stream": stream})
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
        assert error["param"].startswith(field)
        assert field in error["message"]
    assert scripted.source.requests == []


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (
            {"messages": [*user("a"), {"role": "user", "content": [{"type": "text"}]}]},
            "messages[1].content[0].text",
        ),
        ({"prompt": [[1], [2, -3]]}, "prompt[1][1]"),
        ({"prompt": ["a", ""]}, "prompt[1]"),
        ({"prompt": [7] * 512}, "prompt"),
        ({"prompt": [7] * 500, "max_tokens": 13}, "max_tokens"),
        ({"prompt": "a", "stream_options": {"include_usage": True}}, "stream_options"),
        ({"prompt": "a", "allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids"),
        (
            {"messages": user("a"), "continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message",
        ),
    ],
)
def test_the_whole_path_is_named(api, body, param):
    assert api.post(body).json()["error"]["param"] == param


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"null", b'"\xff"', b"[" * 10**5, b"9" * 5000])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/tokenize", "/detokenize"])
def test_a_body_that_is_no_json_object_is_a_400(api, path, content):
    response = api.request("POST", path, content=content)
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]


def test_other_failures_are_shaped_like_openais_too(api):
    unknown = api.post({"model": "huge", "prompt": "a"})
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")
    for status, response in [
        (404, api.get("/v1/nothing")),
        (405, api.get(CHAT)),
        (413, api.request("POST", CHAT, content=b" " * (33 << 20))),
    ]:
        assert (response.status_code, list(response.json())) == (status, ["error"])


def test_nulls_bookkeeping_and_idle_values_change_nothing(api):
    body = {"messages": user("Hi."), "seed": 1, "max_tokens": 8}
    nulls = dict.fromkeys(["n", "stop", "temperature", "logprobs", "stream", "logit_bias", "tools", "model"])
    idle = {
        "user": "u",
        "metadata": {"k": "v"},
        "tools": [],
        "response_format": {"type": "text"},
        "best_of": 1,
    }
    for extra in (nulls, idle):
        response = api.post(body | extra)
        assert response.json()["choices"] == api.ask(body)["choices"]
        assert "X-Seriatim-Ignored-Fields" not in response.headers


@pytest.mark.parametrize("stream", [False, True])
def test_unknown_fields_are_logged_and_named_in_a_header(api, stream, monkeypatch):
    logged = []
    monkeypatch.setattr(
        "seriatim.cluster.runtime.log.logger.warning", lambda text, *values: logged.append(text % values)
    )
    message = {"role": "user", "content": "Hi.", "mood": "ok"}
    response = api.post(
        {"messages": [message], "max_tokens": 1, "stream": stream, "temprature": 0, "é\r\nX: y": 1}
    )
    assert response.status_code == 200
    assert (
        response.headers["X-Seriatim-Ignored-Fields"] == "temprature, %C3%A9%0D%0AX%3A%20y, messages[0].mood"
    )
    (line,) = logged
    assert "temprature" in line
    assert "\n" not in line


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [-1] * 500},
        {"prompt": [[-1] * 50] * 50},
        {"prompt": "a", "logit_bias": dict.fromkeys(range(2000), 999)},
    ],
)
def test_a_long_wrong_list_costs_no_more_errors_than_a_short_one(body):
    with pytest.raises(ValidationError) as caught:
        CompletionRequest(**body)
    assert caught.value.error_count() <= 4


def test_deeply_nested_tool_arguments_stay_text(api):
    call = {"function": {"name": "f", "arguments": "[" * 1000 + "]" * 1000}}
    tokens = api.post({"messages": [{"role": "assistant", "tool_calls": [call]}]}, "/tokenize").json()[
        "tokens"
    ]
    assert f'"{call["function"]["arguments"]}"' in api.model.vocabulary.decode(tokens)[0]


def test_a_typed_request_keeps_what_was_changed_in_place():
    request = CompletionRequest(prompt="a", max_tokens=16)
    request.stop.append(".")
    request.logit_bias[5] = 100
    parsed, _ = parse(CompletionRequest, request)
    assert (parsed.stop, parsed.logit_bias, "max_tokens" in parsed.model_fields_set) == (
        ["."],
        {5: 100},
        True,
    )
