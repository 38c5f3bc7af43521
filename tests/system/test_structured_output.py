"""Structured output on real actors and real models."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import checkpoints
from tests.support.client import text_of, user
from tests.support.grammars import shared_data, validate
from tests.support.in_process import InProcess
from tests.support.on_ray import App
from tests.system.matrix import essence


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("wide", 1),
        ("wide and padded", 1),
        pytest.param("wide", 2, marks=pytest.mark.long),
        pytest.param("wide and padded", 2, marks=pytest.mark.long),
    ],
)
def test_json_object_is_the_same_at_any_number_of_clients(request, checkpoint, family, ranks):
    """With 151,665 tokens, a mask's row and a logits row both end in the middle of a word."""
    model = checkpoint(family, checkpoints.wide_tokenizer)
    settings = {"max_model_len": 64, "max_num_seqs": 32}
    padding = {"151665": 100, "151935": 100} if "padded" in family else {}
    common = {"response_format": {"type": "json_object"}, "logit_bias": padding, "return_token_ids": True}
    bodies = [{"prompt": "Go.", "seed": seed, "max_tokens": 8, "logprobs": 1, **common} for seed in range(4)]
    alone = InProcess(model, **settings)
    replies = list(map(alone.ask, bodies))
    ids = [token for reply in replies for token in reply["choices"][0]["token_ids"]]
    assert {text_of(reply)[0] for reply in replies} == {"{"}
    assert 100_000 < max(ids) < checkpoints.WIDE_TOKENIZER_SIZE

    def check(client):
        for count in (1, 2, 32):
            together = client.ask_together((bodies * 8)[:count], stream=True)
            assert list(map(essence, together)) == list(map(essence, replies * 8))[:count]

    if ranks == 1:
        check(alone)
    else:
        with App(
            request.getfixturevalue("cluster"), "wide", model, tensor_parallel_size=2, **settings
        ) as app:
            check(app)


@pytest.fixture(scope="module")
def app(cluster, smollm2):
    with App(cluster, "structured", smollm2, max_model_len=1024) as deployed:
        yield deployed


class Landmark(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=30)
    floors: int = pydantic.Field(ge=0, le=200)


class City(pydantic.BaseModel):
    name: str
    continent: Literal["Europe", "Asia"]
    landmark: Landmark | None


@pytest.mark.long
def test_the_openai_client_parses_a_pydantic_model(app):
    client = openai.OpenAI(base_url=f"{app.url}/v1", api_key="unused")
    asked = {
        "model": "tiny",
        "messages": user("Describe Paris in JSON."),
        "temperature": 0,
        "max_tokens": 100,
    }
    city = client.chat.completions.parse(**asked, response_format=City).choices[0].message.parsed
    assert city.name == "Paris"
    with client.chat.completions.stream(**asked, response_format=City) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == city


@pytest.mark.long
def test_word_problems_are_answered_validly_by_8_streams(app):
    """A slice of what benchmarks/structured_output.py runs whole."""
    data = json.loads(shared_data("math-json.json"))
    schema = json.loads(json.dumps(data["schema"]).replace('"string"', '"string", "maxLength": 24'))
    schema["properties"]["thoughts"]["maxItems"] = 1
    common = {"guided_json": schema, "max_tokens": 256, "seed": 1, "template_date": "2030-01-02"}
    bodies = [{"messages": user(question), **common} for question in data["questions"][:8]]
    replies = app.ask_together(bodies, stream=True)
    finished = [text_of(reply) for reply in replies if reply["choices"][0]["finish_reason"] == "stop"]
    assert len(finished) > 4
    for text in finished:
        validate(text, schema)
    assert essence(app.ask(bodies[0])) == essence(replies[0])
