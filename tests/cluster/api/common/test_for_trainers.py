"""The fields that trainers ask for."""

import base64
import io

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import simulated_gpu
from tests.support.client import user
from tests.support.in_process import HoppingSource, InProcess
from tests.system import matrix

BODY = {
    "prompt": list(range(40, 110)),
    "seed": 1,
    "max_tokens": 9,
    "ignore_eos": True,
    "return_token_ids": True,
}
BY_ID = {"return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def unbounded(tiny):
    return InProcess(tiny, max_model_len=512, max_logprobs=-1)


def test_minus_one_gives_every_logprob_and_named_ones_are_among_them(unbounded):
    whole, named = (
        unbounded.ask(BODY | BY_ID | fields)["choices"][0]["logprobs"]
        for fields in ({"logprobs": -1}, {"logprobs": 0, "logprob_token_ids": [300, 5]})
    )
    for token, every, some in zip(whole["tokens"], whole["top_logprobs"], named["top_logprobs"], strict=True):
        assert len(every) >= 360
        assert some == {name: every[name] for name in (token, "token_id:300", "token_id:5")}


def test_chat_takes_both(unbounded):
    body = {"messages": user("Hi"), "max_tokens": 1, "logprobs": True, "seed": 1, **BY_ID}
    every, named = (
        unbounded.ask(body | fields)["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        for fields in ({"top_logprobs": -1}, {"logprob_token_ids": [300, 5]})
    )
    assert {"token_id:300", "token_id:5"} <= {each["token"] for each in named}
    assert all(each in every for each in named)


def test_their_limits(api, unbounded):
    assert "--max-logprobs" in api.refusal(BODY | {"logprobs": -1})["message"]
    assert api.refusal(BODY | {"logprobs": 1, "logprob_token_ids": [371]})["param"] == "logprob_token_ids"
    huge = BODY | {"logprobs": -1, "n": 1000, "max_tokens": 400}
    assert "reply" in unbounded.refusal(huge)["message"]


def test_weight_versions_are_told_if_asked_for(api):
    reply = api.ask(BODY | {"return_weight_versions": True}, stream=True)
    span = {"version": "default", "system_fingerprint": reply["system_fingerprint"], "start": 0, "end": 9}
    assert reply["choices"][0]["weight_versions"] == [span]
    assert "weight_versions" not in api.ask(BODY)["choices"][0]


def routes(api, stream=False, **fields):
    choices = api.ask(BODY | {"n": 2, **fields}, stream)["choices"]
    return [np.load(io.BytesIO(base64.b64decode(each["routed_experts"]))) for each in choices], choices


def test_routed_experts_are_those_of_transformers_whatever_the_cache_or_layout(checkpoint):
    model = checkpoint("qwen3-moe")
    shared = {"enable_return_routed_experts": True, "dtype": "float32", **matrix.SHARED}
    api = InProcess(model, **shared, **matrix.DRAFTS, max_num_batched_tokens=29)
    found, choices = routes(api)
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for own, choice in zip(found, choices, strict=True):
        logits = oracle(
            torch.tensor([BODY["prompt"] + choice["token_ids"][:-1]]), output_router_logits=True
        ).router_logits
        assert own[:, [0, -1]].tolist() == torch.stack(logits, 1).topk(3).indices.sort().values.tolist()
    hopping = InProcess(model, HoppingSource(model, **shared), **shared)
    np.testing.assert_equal(routes(api, stream=True)[0], found)
    np.testing.assert_equal(routes(hopping)[0], found)
    np.testing.assert_equal(routes(api, routed_experts_prompt_start=60)[0], [each[60:] for each in found])
    with simulated_gpu.installed(cpu_kernels=True):
        np.testing.assert_equal(routes(InProcess(model, **shared, **matrix.GPU))[0], found)
