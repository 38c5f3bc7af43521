"""Keys, overload, deadlines and draining, through the real routes."""

import asyncio
import json
import re
import threading

import pytest
from pydantic import ValidationError

from seriatim.cluster import build_app
from seriatim.cluster.api.inputs.parsing import MAX_BODY_BYTES, MAX_VALUES
from seriatim.cluster.api.server import uploads
from seriatim.cluster.config.settings import Settings
from tests.support.client import COMPLETIONS, GENERATE, events_of, user
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.responses import RESPONSES

BODY = {"prompt": [5], "max_tokens": 3}


class Gated(ScriptedSource):
    """It sends its first token at once, and the rest when it is let go."""

    def __init__(self):
        super().__init__()
        self.tokens = [70, 71, 72]
        self.go = asyncio.Event()
        self.num_waiting = 0
        self._refusal = None

    async def pace(self, position):
        if position:
            self.num_waiting += 1
            try:
                await self.go.wait()
            finally:
                self.num_waiting -= 1
        if self._refusal:
            raise self._refusal

    def refuse(self, error):
        self._refusal = error
        self.go.set()


def play(api, scenario):
    async def run():
        async with api.session() as session:
            return await scenario(session)

    return asyncio.run(run())


async def held_open(api, session, body):
    task = asyncio.create_task(session.post(COMPLETIONS, json=body))
    before = api.source.num_waiting
    while api.source.num_waiting == before:  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    return task


def test_every_route_but_health_needs_one_of_the_keys(tiny):
    api = InProcess(tiny, Gated(), api_key=["first", "second"])
    routes = {
        (method.upper(), re.sub("{.*}", "x", path))
        for path, methods in api._app.openapi()["paths"].items()
        for method in methods
    }
    routes |= {
        ("GET", path) for path in ("/docs", "/openapi.json", "/none", "/v1/models/health", "/health/x")
    }
    assert len(routes) > 15
    open_to_all = {route for route in routes if api.request(*route).status_code != 401}
    assert open_to_all == {("GET", "/health"), ("GET", "/ping"), ("POST", "/ping")}

    def status(value):
        return api.request("GET", "/v1/models", headers={"Authorization": value}).status_code

    assert set(map(status, ["Bearer first", "bearer  second"])) == {200}
    assert set(
        map(status, ["Bearer", "Bearer firs", "Bearer first2", "Basic first", "first", b"Bearer \xff"])
    ) == {401}
    refusal = api.request("GET", "/v1/models", headers={"Authorization": "Bearer a-guess"})
    assert (refusal.headers["www-authenticate"], refusal.json()["error"]["code"]) == (
        "Bearer",
        "invalid_api_key",
    )
    assert "a-guess" not in refusal.text


@pytest.mark.parametrize("variable", ["SERIATIM_API_KEY", "VLLM_API_KEY"])
def test_the_key_may_come_from_the_environment(tiny, monkeypatch, variable):
    monkeypatch.setenv(variable, "from-outside\n")
    api = InProcess(tiny, Gated())
    assert api.get("/v1/models").status_code == 401
    assert (
        api.request("GET", "/v1/models", headers={"Authorization": "Bearer from-outside"}).status_code == 200
    )


def test_the_deployers_key_goes_with_the_application(monkeypatch):
    monkeypatch.setenv("SERIATIM_API_KEY", "from-outside")
    for given, key in (({}, "from-outside"), ({"api_key": "given"}, "given")):
        settings, *_ = build_app({"model": "m"} | given)._bound_deployment.init_args
        assert [each.get_secret_value() for each in settings.api_key] == [key]


def test_settings_and_their_errors_never_show_a_key():
    settings = Settings(model="m", api_key="hush")
    assert "hush" not in f"{settings!r} {settings} {settings.model_dump()} {settings.model_dump_json()}"
    for wrong in ({"api_key": "hush\n"}, {"api_key": ""}, {"api_key": "hush", "typo": 1}):
        with pytest.raises(ValidationError) as caught:
            Settings(model="m", **wrong)
        assert "hush" not in str(caught.value)


def test_a_stated_size_over_the_limit_is_refused_unread(scripted):
    async def unsent():
        raise AssertionError("the body was asked for")
        yield

    headers = {"Content-Length": str(MAX_BODY_BYTES + 1)}
    assert scripted.request("POST", COMPLETIONS, content=unsent(), headers=headers).status_code == 413


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("item", [[], {}, "\u2222", "\\"])
def test_a_body_of_countless_values_is_refused_undecoded(scripted, item, encoding):
    body = json.dumps({"prompt": [item] * MAX_VALUES}, ensure_ascii=False)[:-1]  # Decoding would fail.
    response = scripted.request("POST", COMPLETIONS, content=body.encode(encoding))
    assert response.status_code == 413 and "strings, lists and objects" in response.text


def test_brackets_and_quotes_inside_a_string_are_not_values(scripted):
    body = {"prompt": "a", "user": '"[{\\' * MAX_VALUES}
    assert scripted.post(body, "/tokenize").status_code == 200


def test_large_bodies_share_a_budget_and_small_ones_are_always_taken(tiny, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 3 * uploads.SMALL_BYTES)
    api = InProcess(tiny, Gated())
    large = BODY | {"user": "a" * (3 * uploads.SMALL_BYTES - 50)}

    async def scenario(session):
        held = [await held_open(api, session, body) for body in (large, BODY | {"user": "a" * 1000})]
        refused = await session.post(COMPLETIONS, json=large)
        assert (refused.status_code, "bodies of open requests" in refused.text) == (429, True)
        api.source.go.set()
        assert {response.status_code for response in await asyncio.gather(*held)} == {200}
        assert (await session.post(COMPLETIONS, json=large)).status_code == 200

    play(api, scenario)


def test_a_body_that_stops_coming_gives_up_its_place(tiny, monkeypatch):
    async def stalled():
        yield b'{"prompt": '
        await asyncio.Event().wait()

    monkeypatch.setattr(uploads, "GRACE_S", 0.1)
    response = InProcess(tiny, Gated()).request("POST", COMPLETIONS, content=stalled())
    assert (response.status_code, "too slowly: 11 bytes" in response.text) == (408, True)


def test_a_full_server_says_429_and_still_answers_health_and_cancel(tiny):
    api = InProcess(tiny, Gated(), max_open_requests=2)

    async def scenario(session):
        held = [await held_open(api, session, BODY | {"stream": stream}) for stream in (True, False)]
        refused = await session.post(COMPLETIONS, json=BODY)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert (await session.get("/health")).status_code == 200
        assert (await session.post(f"{RESPONSES}/resp_1/cancel")).status_code == 404
        api.source.go.set()
        await asyncio.gather(*held)
        assert (await session.post(COMPLETIONS, json=BODY)).status_code == 200

    play(api, scenario)


@pytest.mark.parametrize(("field", "setting"), [(0.2, None), (0.2, 60), (60, 0.2), (None, 0.2)])
def test_the_sooner_deadline_ends_a_request_with_an_error_and_frees_it(tiny, field, setting):
    api = InProcess(tiny, Gated(), request_timeout_s=setting)

    async def scenario(session):
        for path, body in [
            (COMPLETIONS, BODY),
            (RESPONSES, {"input": "Go."}),
            (GENERATE, {"token_ids": [5]}),
        ]:
            whole = await session.post(path, json=body | {"deadline_s": field})
            assert (whole.status_code, whole.json()["error"]["code"]) == (504, "deadline_exceeded")
        assert api.source.num_waiting == 0

    play(api, scenario)


def test_a_stream_keeps_what_came_before_its_deadline(tiny):
    first, last = events_of(InProcess(tiny, Gated()).post(BODY | {"stream": True, "deadline_s": 1}))
    assert first["choices"] and "deadline of 1 s" in last["error"]["message"]


@pytest.mark.parametrize(("policy", "priority"), [("priority", -3), ("fcfs", 0)])
def test_priority_reaches_the_engine_from_every_route(tiny, policy, priority):
    api = InProcess(tiny, ScriptedSource(), scheduling_policy=policy)
    api.source.tokens = [70]
    asked = {"priority": -3, "deadline_s": 600}
    chat = {"messages": user("Go.")} | asked
    for body in (BODY | asked, chat, {"input": "Go."} | asked, api.render(chat)):
        api.ask(body)
    assert [request.priority for request in api.source.requests] == [priority] * 4
    assert api.refusal(BODY | {"priority": "high"})["param"] == "priority"
    assert api.refusal(BODY | {"deadline_s": 0})["param"] == "deadline_s"


@pytest.mark.parametrize("is_in_time", [True, False])
def test_a_drain_takes_no_new_request_and_ends_open_ones_whole_or_with_an_error(tiny, is_in_time):
    api = InProcess(tiny, Gated())

    async def scenario(session):
        stream = await held_open(api, session, BODY | {"stream": True})
        api.service.limiter.is_shut = True
        draining = asyncio.create_task(api.service.drain(600 if is_in_time else 0))
        for response in (await session.get("/health"), await session.post(COMPLETIONS, json=BODY)):
            assert (response.status_code, "shutting down" in response.text) == (503, True)
        if is_in_time:
            api.source.go.set()
        await draining
        return events_of(await stream)[-1]

    last = play(api, scenario)
    assert last["choices"][0]["finish_reason"] if is_in_time else "shutting down" in last["error"]["message"]


def test_long_prompts_that_are_being_tokenised_hold_up_no_short_one(scripted, monkeypatch):
    encode = scripted.model.tokenizer.encode
    released = threading.Event()
    scripted.source.tokens = [70]

    def slowly(text, *options):
        assert len(text) < 100 or released.wait(60)
        return encode(text[:100], *options)

    async def scenario(session):
        long = [
            asyncio.create_task(session.post(COMPLETIONS, json={"prompt": "a" * 70_000})) for _ in range(40)
        ]
        for _ in range(20):
            assert (await session.post(COMPLETIONS, json={"prompt": "short"})).status_code == 200
        assert not any(task.done() for task in long)
        released.set()
        assert {response.status_code for response in await asyncio.gather(*long)} == {200}

    monkeypatch.setattr(scripted.model.tokenizer, "encode", slowly)
    play(scripted, scenario)
