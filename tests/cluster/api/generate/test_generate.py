import json

import pytest
import torch
import transformers

from seriatim.cluster.api.generate import render
from seriatim.cluster.api.generate.protocol import GenerateResponse
from seriatim.cluster.api.inputs.fields import SamplingFields
from tests.support.client import GENERATE, events_of, user
from tests.support.dialects import tools
from tests.support.in_process import InProcess
from tests.support.pictures import picture, showing
from tests.system import matrix

PROMPT = list(range(40, 75))


def generate(client, prompt=PROMPT, stream=False, **params):
    return client.ask({"token_ids": prompt, "sampling_params": params}, stream)


def sampled(choice):
    """Tokens, logprobs and how it ended, whichever endpoint gave them."""
    logprobs = choice["logprobs"] or {}
    values = logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs.get("content", ())]
    count = len(choice["token_ids"])
    finish = choice["finish_reason"].replace("tool_calls", "stop")
    return repr((choice["token_ids"], values[len(values) - count :], finish, choice["stop_reason"]))


def check_rendered(client, body):
    direct = client.ask(body)
    rendered = client.render(body)
    replies = client.ask_together(rendered if isinstance(rendered, list) else [rendered])
    got = [sampled(choice) for reply in replies for choice in reply["choices"]]
    assert got == list(map(sampled, direct["choices"]))
    assert {reply["system_fingerprint"] for reply in replies} == {direct["system_fingerprint"]}
    assert sum(reply["usage"]["total_tokens"] for reply in replies) == direct["usage"]["total_tokens"]


def renderable(requests):
    return [name for name, body in requests.items() if "messages" in body or "prompt" in body]


@pytest.mark.parametrize("name", renderable(matrix.REQUESTS))
def test_render_then_generate_gives_what_chat_or_completions_give(api, name):
    check_rendered(api, matrix.REQUESTS[name])


@pytest.mark.parametrize("name", renderable(matrix.IMAGE_REQUESTS))
@pytest.mark.parametrize("family", ["qwen2.5-vl", "idefics3"])
def test_and_so_it_does_with_images(seeing, family, name):
    check_rendered(seeing(family), matrix.IMAGE_REQUESTS[name])


@pytest.mark.parametrize("dialect", ["harmony", "r1"])
def test_and_with_reasoning_and_tools(speaking, dialect):
    api = speaking(dialect, scripted=False)
    for body in matrix.PARSED_REQUESTS[:-1]:
        body = body | {"include_reasoning": True}  # Generate lists every token.
        check_rendered(api, body | {"logit_bias": dict.fromkeys(api.model.parsers.markers.values(), 3)})


def test_render_carries_or_applies_every_sampling_field():
    applied = {"best_of", "max_completion_tokens", "truncate_prompt_tokens", "include_stop_str_in_output"}
    constraints = {"response_format", "structured_outputs", "structural_tag"}
    left = SamplingFields.model_fields.keys() - {
        *render._AS_GIVEN,
        *render._AS_RESOLVED,
        *applied,
        *constraints,
    }
    assert [name for name in left if not name.startswith("guided_")] == []


def test_render_keeps_how_a_reply_is_sent_and_draws_no_seed(api):
    given = {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": "s", "request_id": "r"}
    rendered = api.render({"messages": user("Hi."), "max_tokens": 3, **given})
    assert rendered.items() >= given.items()
    first, second = (events_of(api.post(rendered))[-1] for _ in range(2))
    assert (first["request_id"], first["choices"]) == ("r", [])
    assert first["seed"] != second["seed"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [2, 4, 8])
@pytest.mark.parametrize("parts", [["Tell me."], [picture(), "Tell me."]], ids=["text", "image"])
def test_every_choice_comes_back_with_one_finish(seeing, parts, n, stream):
    api = seeing()
    body = {"messages": showing(*parts), "n": n, "max_tokens": 16, "logit_bias": {"2": 3.5}}
    replies = api.ask_together([api.render({**body, "seed": seed}) for seed in range(10)], stream)
    for reply in replies:  # Collecting a stream fails on anything after a choice's finish.
        assert [choice["index"] for choice in reply["choices"]] == list(range(n))
        for choice in reply["choices"]:
            assert choice["finish_reason"] == ("stop" if choice["token_ids"][-1] == 2 else "length")
        assert reply["usage"]["completion_tokens"] == sum(len(c["token_ids"]) for c in reply["choices"])
    assert sum(len({len(c["token_ids"]) for c in reply["choices"]}) > 1 for reply in replies) >= 5


@pytest.mark.parametrize("family", ["qwen2.5-vl", "idefics3"])
@pytest.mark.parametrize("parts", [["Tell me."], [picture(), "Tell me."]], ids=["text", "image"])
def test_sampled_logprobs_are_those_of_the_same_tokens_as_a_prompt(seeing, family, parts):
    api = seeing(family)
    body = {"messages": showing(*parts), "logprobs": True, "ignore_eos": True}
    request = api.render(body | {"seed": 1, "n": 2, "max_tokens": 40, "temperature": 0.7, "top_k": 30})
    for choice in api.ask(request)["choices"]:
        scoring = {"token_ids": request["token_ids"] + choice["token_ids"]}
        scoring["sampling_params"] = {"max_tokens": 0, "prompt_logprobs": 0}
        scored = api.ask(request | scoring)["prompt_logprobs"][-40:]
        got = [(int(token), e["logprob"], e["rank"]) for entry in scored for token, e in entry.items()]
        assert repr(got) == repr(
            [(e["token_id"], e["logprob"], e["rank"]) for e in choice["logprobs"]["content"]]
        )


def test_a_reply_has_vllms_shape(api):
    reply = generate(api, seed=1, max_tokens=30, logprobs=3, prompt_logprobs=1)
    assert GenerateResponse.model_validate(reply).model_dump(exclude_unset=True) == reply
    assert (len(reply["prompt_logprobs"]), reply["prompt_logprobs"][0]) == (len(PROMPT), None)
    (choice,) = reply["choices"]
    assert [entry["token_id"] for entry in choice["logprobs"]["content"]] == choice["token_ids"]
    for entry in choice["logprobs"]["content"]:
        own, *others = entry.pop("top_logprobs")
        assert own == entry
        assert [other["rank"] for other in others] == [r for r in (1, 2, 3) if r != own["rank"]][:2]
    assert {entry["rank"] <= 2 for entry in choice["logprobs"]["content"]} == {True, False}


def test_the_tokens_of_a_stop_string_are_kept_by_default(api):
    letter = api.encode("Z")
    common = {"stop": "ZZ", "max_tokens": 9}
    for keep, expected in [(None, letter * 2), (False, [])]:
        (choice,) = generate(api, allowed_token_ids=letter, include_stop_str_in_output=keep, **common)[
            "choices"
        ]
        assert (choice["token_ids"], choice["stop_reason"]) == (expected, "ZZ")


def test_with_no_limit_it_may_fill_the_context(api):
    assert generate(api, [5] * 480, ignore_eos=True)["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    ("given", "param", "said"),
    [
        ({"sampling_params": {"temprature": 1}}, "sampling_params.temprature", "did you mean temperature"),
        (
            {"sampling_params": {"structured_outputs": {"regex": "a", "x": 1}}},
            "sampling_params.structured_outputs.x",
            "not a field",
        ),
        ({"sampling_params": {"extra_args": {"a": 1}}}, "sampling_params.extra_args", "not supported"),
        ({"sampling_params": {"logprobs": 21}}, "sampling_params.logprobs", "at most 20"),
        ({"sampling_params": {"max_tokens": 512}}, "sampling_params.max_tokens", "maximum context"),
        ({"sampling_params": {"logit_bias": {"999": 1}}}, "sampling_params.logit_bias", "outside"),
        (
            {"sampling_params": {"structured_outputs": {"regex": "("}}},
            "sampling_params.structured_outputs.regex",
            "",
        ),
        ({"sampling_params": {"top_p": 2}}, "sampling_params.top_p", "less than"),
        ({"temperature": 0}, "temperature", "belongs in sampling_params"),
        ({"reply_format": {"tool_choice": "required"}}, "reply_format.tool_choice", "no tools"),
        (
            {
                "reply_format": {
                    "tool_choice": "required",
                    "tools": tools({"name": "f", "parameters": {"not": {"minProperties": 3}}}),
                }
            },
            "reply_format.tools",
            "'not'",
        ),
        ({"token_ids": []}, "token_ids", "no tokens"),
        ({"token_ids": [371]}, "token_ids", "outside"),
        ({"token_ids": [1.5]}, "token_ids[0]", "integer"),
        (
            {
                "features": {
                    "mm_placeholders": {"image": [{"offset": 0, "length": 1}]},
                    "kwargs_data": {"image": [""]},
                }
            },
            "features.kwargs_data.image[0]",
            "takes only text",
        ),
    ],
)
def test_a_bad_field_is_refused_by_its_path(api, given, param, said):
    error = api.refusal({"token_ids": PROMPT, **given}, GENERATE)
    assert error["param"] == param
    assert error["message"].startswith(f"{param}: ") and said in error["message"]


def test_what_a_list_of_prompts_renders_to_is_bounded(api, monkeypatch):
    monkeypatch.setattr(render, "MAX_RENDERED_BYTES", 50_000)
    body = {"prompt": ["a"] * 4, "guided_regex": "a" * 10_000}
    assert len(api.render(body)) == 4
    assert "send fewer" in api.refusal(body | {"prompt": ["a"] * 5}, "/v1/completions/render")["message"]


def test_vllms_own_bookkeeping_in_sampling_params_is_accepted(api):
    idle = {"detokenize": False, "output_kind": 2, "extra_args": None, "skip_clone": True}
    assert (
        generate(api, seed=1, max_tokens=4, **idle)["choices"]
        == generate(api, seed=1, max_tokens=4)["choices"]
    )


def test_a_prompt_is_scored_once_for_all_its_choices(api, monkeypatch):
    runner = api.source.engine.runner
    computed = []
    launch = runner._graph_runner.launch
    monkeypatch.setattr(
        runner._graph_runner, "launch", lambda *args: [computed.extend(args[0]), launch(*args)]
    )
    body = {"prompt": list(range(100, 261)), "prompt_logprobs": 1, "max_tokens": 1}
    choices = api.ask({**body, "n": 8})["choices"]
    assert sum(span.stop - span.start for span in computed) == 160 + 8
    (alone,) = api.ask(body)["choices"]
    assert {json.dumps(choice["prompt_logprobs"]) for choice in choices} == {
        json.dumps(alone["prompt_logprobs"])
    }


@pytest.fixture(scope="module")
def both_modes(tiny):
    modes = ("raw_logprobs", "processed_logprobs")
    return [InProcess(tiny, max_model_len=64, max_logprobs=400, logprobs_mode=mode) for mode in modes]


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.2},
        {"temperature": 0, "top_k": 2, "logit_bias": {"7": 9}},
        {"temperature": 1.4, "top_k": 50, "top_p": 0.7, "min_p": 0.1, "repetition_penalty": 1.5},
        {"allowed_token_ids": [50, 60, 70]},
    ],
    ids=str,
)
def test_processed_logprobs_are_what_transformers_warpers_leave(both_modes, params):
    raw, processed = (
        generate(each, seed=1, max_tokens=1, logprobs=371, prompt_logprobs=0, **params) for each in both_modes
    )
    assert raw["system_fingerprint"] != processed["system_fingerprint"]
    assert raw["prompt_logprobs"] == processed["prompt_logprobs"]
    assert raw["choices"][0]["token_ids"] == processed["choices"][0]["token_ids"]

    runner = both_modes[0].source.engine.runner
    scores = runner.model.logits(runner._logit_rows.tensor[:1])[:, :360].clone()
    for token, bias in params.get("logit_bias", {}).items():
        scores[0, int(token)] += bias
    warpers = [transformers.RepetitionPenaltyLogitsProcessor(params.get("repetition_penalty", 1.0))]
    if params.get("temperature"):
        warpers += [
            transformers.TemperatureLogitsWarper(params["temperature"]),
            transformers.MinPLogitsWarper(params.get("min_p", 0)),
            transformers.TopKLogitsWarper(params.get("top_k", 360)),
            transformers.TopPLogitsWarper(params.get("top_p", 1.0)),
        ]
    for warper in warpers[: 2 if "top_k" not in params else None]:
        scores = warper(torch.tensor([PROMPT]), scores)
    ids = [t for t in params.get("allowed_token_ids", range(360)) if scores[0, t].isfinite()]
    expected = dict(zip(ids, scores[0, ids].log_softmax(0).tolist(), strict=True))
    listed = processed["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert {entry["token_id"]: entry["logprob"] for entry in listed} == pytest.approx(expected, abs=1e-5)
