"""One API key sees nothing of another's, and cannot use up what the other needs."""

import asyncio

import pytest

from seriatim.cluster.api.common.limits import Quota
from tests.cluster.api.server.test_middleware import BODY, Gated, held_open, play
from tests.support.client import COMPLETIONS, Client
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.pictures import picture, showing
from tests.support.responses import RESPONSES
from tests.support.resuming import blocks_of, stream_after

KEYS = ["first", "second"]


def clients_of(api):
    clients = [Client(app=api._app) for _ in KEYS]
    for client, key in zip(clients, KEYS, strict=True):
        client.headers = {"Authorization": f"Bearer {key}"}
    return clients


@pytest.fixture(scope="module")
def clients(tiny):
    return clients_of(InProcess(tiny, max_model_len=512, api_key=KEYS))


def test_the_prefix_cache_is_each_keys_own_and_the_bytes_are_the_same(clients):
    body = {"prompt": list(range(200, 250)), "max_tokens": 4, "seed": 1, "logprobs": 1}
    replies = [client.ask(body) for client in clients * 2]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies] == [0, 0, 48, 48]
    assert len({repr(each["choices"]) for each in replies}) == 1


def test_so_is_the_image_cache_and_one_keys_render_works_for_another(checkpoint):
    api = InProcess(checkpoint("qwen2.5-vl"), max_model_len=512, api_key=KEYS)
    first, second = clients_of(api)
    rendered = first.render({"messages": showing(picture(0)), "max_tokens": 2, "seed": 1})
    assert first.ask(rendered)["choices"] == second.ask(rendered)["choices"]
    assert len(api.source.engine.runner.embeddings) == 2


def test_a_stored_response_opens_in_no_way_for_another_key(clients):
    owner, stranger = clients
    response = owner.ask({"input": "Go.", "max_output_tokens": 3})
    path = f"{RESPONSES}/{response['id']}"
    for attempt in (
        stranger.get(path),
        stranger.get(f"{path}?stream=true"),
        stranger.request("POST", f"{path}/cancel"),
        stranger.request("DELETE", path),
        stranger.post({"input": "On.", "previous_response_id": response["id"]}),
        stranger.post({"input": [{"type": "item_reference", "id": response["output"][0]["id"]}]}),
    ):
        assert (attempt.status_code, attempt.json()["error"]["code"]) == (404, "response_not_found")
    assert owner.get(path).json() == response


def test_nor_does_a_stream_resume_for_it(clients):
    body = BODY | {"stream": True}
    assert stream_after(clients[1], body, blocks_of(stream_after(clients[0], body))[0]).status_code == 409


def test_a_key_that_fills_the_store_loses_its_own_responses(tiny):
    api = InProcess(tiny, ScriptedSource(), api_key=KEYS, response_store_bytes=12000)
    api.source.tokens = [70]
    modest, greedy = clients_of(api)
    ids = [client.ask({"input": "Go."})["id"] for client in [modest, *[greedy] * 20]]
    assert modest.get(f"{RESPONSES}/{ids[0]}").status_code == 200
    assert greedy.get(f"{RESPONSES}/{ids[1]}").status_code == 404


def test_a_key_cannot_take_every_open_place(tiny):
    api = InProcess(tiny, Gated(), api_key=KEYS, max_open_requests=4)

    async def scenario(session):
        session.headers["Authorization"] = "Bearer first"
        held = [await held_open(api, session, BODY) for _ in range(3)]
        assert (await session.post(COMPLETIONS, json=BODY)).status_code == 429
        session.headers["Authorization"] = "Bearer second"
        held.append(await held_open(api, session, BODY))
        api.source.go.set()
        assert {response.status_code for response in await asyncio.gather(*held)} == {200}

    play(api, scenario)


@pytest.mark.parametrize(("tenants", "most"), [(0, 100), (1, 100), (2, 75), (5, 60), (200, 100)])
def test_a_quota_keeps_half_for_equal_parts(tenants, most):
    quota = Quota(100, tenants)
    assert quota.has_room("a", most)
    assert not quota.has_room("a", most + 1)
