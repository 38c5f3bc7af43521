"""What each sampling field does, on a real model."""

import json

import pytest

from tests.support.checkpoints import EOS, TOKENIZER_SIZE, VOCAB_SIZE
from tests.support.client import text_of, user
from tests.support.in_process import InProcess, ScriptedSource


def choice(api, **fields):
    body = {"prompt": "A made-up word:", "max_tokens": 24, "seed": 1, "return_token_ids": True}
    return api.ask(body | fields)["choices"][0]


def ids(api, **fields):
    return choice(api, **fields)["token_ids"]


def test_a_seed_repeats_and_seeds_differ(api):
    seeds = [*range(1, 9), 2**32 + 1, 2**63 - 1, -2]
    first, second = ([tuple(ids(api, seed=seed)) for seed in seeds] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(seeds)


@pytest.mark.parametrize("seed", [None, -1])
def test_a_reply_names_the_drawn_seed_that_replays_it(api, seed):
    body = {"prompt": "a", "max_tokens": 20, "n": 2, "seed": seed}
    reply = api.ask(body)
    assert api.ask(body)["seed"] != reply["seed"]
    assert api.ask({**body, "seed": reply["seed"]})["choices"] == reply["choices"]


@pytest.mark.parametrize(
    "fields", [{"temperature": 9e-6}, {"top_k": 1}, {"top_p": 1e-60}, {"min_p": 1}], ids=str
)
def test_each_cut_off_can_be_narrowed_to_greedy(api, fields):
    assert ids(api, **fields) == ids(api, temperature=0) != ids(api)


@pytest.mark.parametrize("top_k", [-1, 0, 10**20])
def test_top_k_can_be_off(api, top_k):
    assert ids(api, top_k=top_k) == ids(api)


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 9}]
)
def test_penalties_lessen_repetition(api, penalty):
    narrow = {"temperature": 0, "allowed_token_ids": list(range(100, 130)), "max_tokens": 14}
    assert len(set(ids(api, **narrow, **penalty))) > len(set(ids(api, **narrow)))


def test_logprobs_are_the_models_own_whatever_bends_the_choice(api):
    plain = choice(api, logprobs=5, max_tokens=1)["logprobs"]["top_logprobs"][0]
    bent = choice(api, logprobs=5, max_tokens=1, temperature=0.01, top_p=0.01, allowed_token_ids=[70])
    assert list(bent["logprobs"]["top_logprobs"][0].items())[:5] == list(plain.items())[:5]
    assert bent["token_ids"] == [70]
    assert bent["logprobs"]["token_logprobs"][0] < -1


def test_end_of_sequence_min_tokens_and_ignore_eos(api):
    eager = {"logit_bias": {str(EOS): 100}}
    ended = choice(api, **eager)
    assert (ended["token_ids"], ended["text"], ended["finish_reason"], ended["stop_reason"]) == (
        [EOS],
        "",
        "stop",
        None,
    )
    assert ids(api, **eager, min_tokens=5).index(EOS) == 5
    assert choice(api, **eager, ignore_eos=True, max_tokens=2)["text"] == ""
    shown = choice(api, **eager, ignore_eos=True, max_tokens=2, skip_special_tokens=False)
    assert (shown["text"], shown["finish_reason"]) == ("<|im_end|>" * 2, "length")


def test_stop_token_ids(api):
    free = ids(api)
    stopped = choice(api, stop_token_ids=[free[3]], ignore_eos=True)
    assert (stopped["token_ids"], stopped["stop_reason"]) == (free[: free.index(free[3]) + 1], free[3])


def test_bad_words_are_never_completed(api):
    fields = {"allowed_token_ids": [api.encode(letter)[0] for letter in "qxz"], "max_tokens": 80}
    assert "qx" in choice(api, **fields)["text"]
    text = choice(api, **fields, bad_words=["qx", "z"])["text"]
    assert "z" not in text
    assert "qx" not in text


def test_a_request_that_masks_every_token_midway_gets_an_error(api):
    response = api.post({"prompt": "a", "allowed_token_ids": api.encode("q"), "bad_words": ["qq"]})
    assert response.status_code == 400
    assert "no token to pick" in response.json()["error"]["message"]


def test_padding_ids_are_never_sampled(api):
    biased = {str(token): 100 for token in range(TOKENIZER_SIZE, VOCAB_SIZE)}
    assert ids(api, logit_bias=biased) == ids(api)


@pytest.mark.parametrize("stream", [False, True])
def test_all_n_choices_come_back_and_usage_counts_the_prompt_once(api, stream):
    body = {"messages": user("Name a fruit."), "max_tokens": 64, "n": 8, "seed": 5, "stop": ["e"]}
    for reply in api.ask_together([{**body, "return_token_ids": True}] * 10, stream):
        lengths = [len(each["token_ids"]) for each in reply["choices"]]
        assert [each["index"] for each in reply["choices"] if each["finish_reason"]] == list(range(8))
        assert len(set(lengths)) > 2
        assert reply["usage"]["completion_tokens"] == sum(lengths)
        assert reply["usage"]["prompt_tokens"] == len(reply["prompt_token_ids"])


def test_a_stop_inside_the_budget_is_reported_as_a_stop(api):
    (token,) = api.encode(" la")
    body = {"prompt": "la la la", "allowed_token_ids": [token], "stop": [" la la la"], "logprobs": 1}
    body["seed"] = 1
    for limit in range(1, 9):
        whole, streamed = (api.ask({**body, "max_tokens": limit}, stream) for stream in (False, True))
        (only,) = whole["choices"]
        count = limit if limit < 3 else 0
        assert (only["text"], only["finish_reason"]) == (" la" * count, "length" if count else "stop")
        assert len(only["logprobs"]["tokens"]) == whole["usage"]["completion_tokens"] == count
        assert streamed["choices"] == whole["choices"]


def test_cached_tokens_are_reported_and_a_salt_keeps_caches_apart(api):
    def cached(**fields):
        usage = api.ask({"prompt": list(range(200, 250)), "max_tokens": 1, **fields})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a"), cached(cache_salt="b")] == [
        0,
        48,
        0,
        48,
        0,
    ]


def test_the_checkpoints_generation_config_gives_the_defaults(api, own_tiny, tiny):
    given = {"temperature": 0.5, "top_k": 9, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3}
    (own_tiny / "generation_config.json").write_text(
        json.dumps({**given, "max_new_tokens": 30, "eos_token_id": [70]})
    )
    body = {"messages": user("Hi."), "seed": 2, "ignore_eos": True}
    expected = text_of(api.ask({**body, **given, "max_tokens": 30}))
    own = InProcess(own_tiny)
    neutral = InProcess(own_tiny, generation_config="vllm")
    assert (
        text_of(own.ask(body))
        == text_of(InProcess(tiny, generation_config=str(own_tiny)).ask(body))
        == expected
    )
    assert ids(neutral, ignore_eos=True) == ids(api, ignore_eos=True) != ids(own, ignore_eos=True)
    assert ids(own, temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1, ignore_eos=True) == ids(
        api, ignore_eos=True
    )
    assert ids(neutral, allowed_token_ids=[70]) == [70]


def params_under(model, body, **settings):
    api = InProcess(model, ScriptedSource(), max_model_len=512, **settings)
    api.source.tokens = [70]
    api.ask({"messages": user("Hi.")} | body)
    return api.source.requests[0].choices[0].params


def test_generation_configs_penalties_are_defaults_too(own_tiny):
    (own_tiny / "generation_config.json").write_text('{"presence_penalty": 1.5, "frequency_penalty": 0.25}')
    default = params_under(own_tiny, {})
    assert (default.presence_penalty, default.frequency_penalty) == (1.5, 0.25)
    assert params_under(own_tiny, {"presence_penalty": 0}).presence_penalty == 0
    overridden = params_under(own_tiny, {}, override_generation_config={"presence_penalty": 1})
    assert (overridden.presence_penalty, overridden.frequency_penalty) == (1, 0.25)


def test_the_operators_max_new_tokens_caps_a_request_and_the_publishers_is_a_default(own_tiny):
    (own_tiny / "generation_config.json").write_text('{"max_new_tokens": 30}')
    asked = {"max_tokens": 90}
    assert params_under(own_tiny, {}).max_tokens == 30
    assert params_under(own_tiny, asked).max_tokens == 90
    assert params_under(own_tiny, asked, generation_config=str(own_tiny)).max_tokens == 30
    assert params_under(own_tiny, asked, override_generation_config={"max_new_tokens": 40}).max_tokens == 40
