"""One application on the shared Ray, through the real proxy and through its handle."""

import asyncio
import json
import socket

import pytest
from ray import serve

from seriatim.cluster import (
    ChatCompletion,
    ChatCompletionChunk,
    ChatRequest,
    CompletionRequest,
    RequestError,
    ResponsesRequest,
)
from seriatim.cluster.cli.main import main
from tests.support.bad_requests import BAD_REQUESTS
from tests.support.client import COMPLETIONS, collect, events_of, route_of, user
from tests.support.dialects import DIAL, tools
from tests.support.on_ray import App, descendants, wait_until
from tests.support.responses import final_of, respond, said_in_response
from tests.system.matrix import REQUESTS, essence

# Far more work than any test waits for, so that only an abort can end it.
ENDLESS = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True, "n": 1000}


@pytest.fixture(scope="module")
def app(cluster, tiny):
    with App(cluster, "serving", tiny, max_num_seqs=32, max_num_batched_tokens=32) as deployed:
        yield deployed


def wait_until_idle(app):
    def load():
        status = app.status()
        return status.num_running, status.num_waiting, status.num_used_blocks

    wait_until(lambda: load() == (0, 0, 0), "the engine has freed everything", seconds=30)


def send(cluster, app, body):
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", cluster.port))
    head = f"POST /{app.name}{COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def test_the_parts_run_under_their_own_names(app):
    replicas = [f"ServeReplica:serving:{name}" for name in ("Ingress", "Engine", "ResponseStore")]
    for title in (*replicas, "Worker", "OrderedOutput"):
        assert descendants(f"ray::{title}"), title


@pytest.mark.parametrize("name", ["choices", "scored prompt", "schema", "regex"])
def test_a_handle_gives_what_http_gives(app, name):
    body = REQUESTS[name]
    handle = serve.get_app_handle(app.name)
    method, kind = ("chat", ChatRequest) if "messages" in body else ("completions", CompletionRequest)
    expected = essence(app.ask(body))
    for request in (body, kind(**body)):
        reply = getattr(handle, method).remote(request).result()
        assert essence(reply.model_dump(exclude_unset=True)) == expected
    streaming = getattr(handle.options(stream=True), f"{method}_stream")
    chunks = streaming.remote(kind(**body, stream_options={"include_usage": True}))
    assert essence(collect(chunk.model_dump(exclude_unset=True) for chunk in chunks)) == expected


def test_a_handles_replies_and_errors_are_typed(app):
    body = {"messages": user("Hi."), "max_tokens": 2}
    assert isinstance(app.handle.chat.remote(body).result(), ChatCompletion)
    assert {type(c) for c in app.handle.options(stream=True).chat_stream.remote(body)} == {
        ChatCompletionChunk
    }
    for field, value, status in (("top_p", 7, 400), ("model", "huge", 404), ("stream", True, 400)):
        with pytest.raises(RequestError) as caught:
            app.handle.chat.remote({**body, field: value}).result()
        assert (caught.value.param, caught.value.status) == (field, status)


def test_a_handle_makes_keeps_and_resumes_responses(app):
    body = {
        "input": "Go.",
        "tools": tools(DIAL, flat=True),
        "tool_choice": {"type": "function", "name": "set_dial"},
        "seed": 2,
    }
    expected = said_in_response(respond(app, body))
    streaming = app.handle.options(stream=True)
    whole = app.handle.responses.remote(ResponsesRequest(**body)).result()
    assert expected[2] == [(item.name, item.arguments) for item in whole.output] != []
    assert app.handle.retrieve_response.remote(whole.id).result() == whole
    listed = app.handle.input_items.remote(whole.id).result().model_dump(exclude_unset=True)
    assert listed == app.get(f"/v1/responses/{whole.id}/input_items").json()

    events = list(streaming.responses_stream.remote(body | {"background": True}))
    final = final_of([event.model_dump(exclude_unset=True) for event in events])
    assert said_in_response(final) == expected
    assert list(streaming.resume_response.remote(final["id"], 4)) == events[5:]
    assert app.handle.cancel_response.remote(final["id"]).result().status == "completed"
    app.handle.delete_response.remote(final["id"]).result()
    with pytest.raises(RequestError, match="was deleted"):
        app.handle.retrieve_response.remote(final["id"]).result()


def test_bad_requests_harm_no_other(app):
    healthy = {"prompt": [5], "seed": 1, "max_tokens": 3000, "ignore_eos": True, "logprobs": 0}

    async def scenario():
        async with app.session() as session:
            bad = [session.post(route_of(body), content=json.dumps(body)) for body, _ in BAD_REQUESTS]
            return await asyncio.gather(session.post(COMPLETIONS, json={**healthy, "stream": True}), *bad)

    stream, *refusals = asyncio.run(scenario())
    assert {response.status_code for response in refusals} == {400}
    assert collect(events_of(stream))["choices"] == app.ask(healthy)["choices"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_disconnect_frees_the_request(cluster, app, stage, stream):
    body = {**ENDLESS, "stream": stream}
    if stage == "prefill":
        body |= {"prompt": [5] * 4000, "max_tokens": 1, "prompt_logprobs": 0}
    with send(cluster, app, body) as first:
        wait_until(lambda: app.status().num_running, "it runs")
        if stage == "queued":
            with send(cluster, app, body):
                wait_until(lambda: app.status().num_waiting > 1000, "a second request is queued")
            wait_until(lambda: app.status().num_waiting < 1000, "the second is dropped", seconds=30)
        elif stage == "decode" and stream:
            assert first.recv(12) == b"HTTP/1.1 200"
    wait_until_idle(app)


def test_disconnects_harm_no_other_request(cluster, app):
    """Ray cancels a request's remote calls along with it, and a plan that it set off is not its own."""
    healthy = {"prompt": [5], "seed": 1, "max_tokens": 50, "logprobs": 0}
    expected = app.ask(healthy)["choices"]
    workers = set(descendants("ray::Worker"))
    for _ in range(10):
        with send(cluster, app, {"prompt": [5] * 4000, "max_tokens": 1, "prompt_logprobs": 0, "n": 8}):
            wait_until(lambda: app.status().num_running, "it runs")
        assert app.ask(healthy)["choices"] == expected
        wait_until_idle(app)
    assert set(descendants("ray::Worker")) == workers


def test_cancelling_a_handles_stream_frees_the_request(app):
    chunks = app.handle.options(stream=True).completions_stream.remote(ENDLESS)
    next(chunks)
    chunks.cancel()
    wait_until_idle(app)


def test_a_stop_string_frees_its_choice_while_the_others_run(cluster, app, api):
    # Each choice says "q" and "x" at random. Some hit the stop by chance, and the rest go on.
    letters = api.encode("q") + api.encode("x")
    body = {
        "prompt": [5],
        "allowed_token_ids": letters,
        "stop": "qx" * 5,
        "temperature": 1000,
        "seed": 0,
        "n": 30,
        "max_tokens": 1200,
    }
    reasons = [choice["finish_reason"] for choice in app.ask(body)["choices"]]
    assert 0 < reasons.count("length") < 25
    with send(cluster, app, body):
        wait_until(lambda: 0 < app.status().num_running < 28, "some choices have left the engine", seconds=30)
    wait_until_idle(app)


def test_bench_counts_what_it_sent(app, capsys):
    sizes = ["--clients", "40", "--input-tokens", "5", "--output-tokens", "4", "--vocab-size", "300"]
    assert main(["bench", app.url, *sizes, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["failed"], report["input_tokens"], report["output_tokens"]) == (0, 200, 160)


def test_an_urgent_request_passes_a_full_engine_and_a_deadline_frees_a_long_one(cluster, app):
    with send(cluster, app, ENDLESS):
        wait_until(lambda: app.status().num_running, "it runs")
        assert app.ask({"prompt": [5], "priority": -1})["choices"]
        assert app.post(ENDLESS | {"n": 100, "deadline_s": 0.3}).status_code == 504
    wait_until_idle(app)


def test_bench_explains_a_refusal(app, capsys):
    assert main(["bench", app.url]) == 1
    assert "outside the vocabulary" in capsys.readouterr().err


def test_256_streams_say_what_one_says(app):
    body = {"messages": user("Count upwards."), "temperature": 0, "max_tokens": 16, "ignore_eos": True}
    expected = app.ask(body)["choices"]
    assert all(reply["choices"] == expected for reply in app.ask_together([body] * 256, stream=True))
