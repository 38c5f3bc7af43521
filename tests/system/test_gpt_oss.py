"""The deployment that we are built for, in miniature: the real command, its flags, and the openai client."""

import asyncio

import httpx
import openai
import pytest

from tests.support import reciter
from tests.support.client import user
from tests.support.dialects import DIAL, said_in, tools
from tests.support.in_process import InProcess
from tests.support.on_ray import Server, descendants, listeners, wait_until
from tests.support.responses import RESPONSES, events_in, final_of, said_in_response
from tests.support.tripwire import Tripwire, stop
from tests.system.matrix import essence

FLAGS = (
    "--tensor-parallel-size 4 --enable-expert-parallel --async-scheduling "
    "--tool-call-parser openai --reasoning-parser openai_gptoss --enable-auto-tool-choice"
)
QUESTIONS = [list(reciter.RECITALS)[index % 3] for index in range(32)]
_OURS = {"temperature": 0, "seed": 1, "template_date": reciter.DATE}
LONG = {"input": "Count.", "ignore_eos": True, "max_output_tokens": 8000, "background": True}


def chat(question):
    return {
        "messages": user(question),
        "tools": tools(DIAL),
        "logprobs": True,
        "return_token_ids": True,
        **_OURS,
    }


def response(question):
    return {"input": question, "tools": tools(DIAL, flat=True), **_OURS}


def recited(question):
    recital = reciter.RECITALS[question]
    return recital.content, recital.reasoning, recital.calls, recital.finish


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reciter.train(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="module")
def tripwire(tmp_path_factory):
    return Tripwire(tmp_path_factory.mktemp("tripwire"))


@pytest.fixture(scope="module")
def server(model, tripwire, tmp_path_factory):
    flags = [*FLAGS.split(), "--served-model-name", "tiny", "--max-model-len", 8192, "--port", 0]
    with Server(tmp_path_factory.mktemp("server"), model, *flags, env=tripwire.env).ready() as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="unused",
        max_retries=0,
        http_client=httpx.Client(trust_env=False),
    )


def test_32_streams_on_each_endpoint_lose_and_move_no_token(server, model):
    async def respond_to_all():
        async with server.session() as http:
            return await asyncio.gather(
                *(http.post(RESPONSES, json=response(each) | {"stream": True}) for each in QUESTIONS)
            )

    async def both():
        return await asyncio.gather(
            asyncio.to_thread(server.ask_together, list(map(chat, QUESTIONS)), True), respond_to_all()
        )

    alone = InProcess(model, max_model_len=8192, max_num_seqs=1)
    expected = {question: essence(alone.ask(chat(question))) for question in reciter.RECITALS}
    for question, chatted, streamed in zip(QUESTIONS, *asyncio.run(both()), strict=True):
        tokens = alone.encode(reciter.RECITALS[question].said)
        final = final_of(events_in(streamed))
        assert said_in(chatted) == said_in_response(final) == recited(question)
        assert (chatted["choices"][0]["token_ids"], final["usage"]["output_tokens"]) == (tokens, len(tokens))
        assert essence(chatted) == expected[question]
    assert {address.is_loopback for address in listeners(server.family())} == {True}


@pytest.mark.parametrize("question", reciter.RECITALS)
def test_the_openai_stream_helpers(client, question):
    content, _, calls, finish = recited(question)
    given = {"model": "tiny", "extra_body": _OURS}
    with client.chat.completions.stream(
        messages=user(question), tools=tools(DIAL, strict=True), **given
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.content or "", choice.finish_reason) == (content, finish)
    assert [
        (call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()
    ] == calls
    with client.responses.stream(input=question, tools=tools(DIAL, flat=True), **given) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        final = stream.get_final_response()
    assert text == final.output_text == content
    assert [(item.name, item.arguments) for item in final.output if item.type == "function_call"] == calls
    assert client.responses.retrieve(final.id).output_text == content
    client.responses.delete(final.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(final.id)


def test_a_dropped_background_stream_is_resumed(client):
    with client.responses.create(
        model="tiny",
        background=True,
        stream=True,
        input="Count.",
        tools=tools(DIAL, flat=True),
        extra_body=_OURS,
    ) as stream:
        events = [next(stream).to_dict() for _ in range(9)]
    events += (
        event.to_dict()
        for event in client.responses.retrieve(events[0]["response"]["id"], stream=True, starting_after=8)
    )
    assert said_in_response(final_of(events)) == recited("Count.")


@pytest.mark.long
def test_stored_responses_outlive_their_ingress_and_its_running_ones_fail(server, client):
    kept = server.post(response("Count."), RESPONSES).json()
    cancelled, running = (server.post(LONG, RESPONSES).json()["id"] for _ in range(2))
    wait_until(lambda: client.responses.retrieve(running).output, "it has begun")
    assert client.responses.cancel(cancelled).status == "cancelled"
    (ingress,) = descendants("ray::ServeReplica:default:Ingress", server.process.pid)
    ingress.kill()
    wait_until(lambda: server.get(f"{RESPONSES}/{kept['id']}").status_code == 200, "a new ingress answers")
    assert server.get(f"{RESPONSES}/{kept['id']}").json() == kept
    events = events_in(server.get(f"{RESPONSES}/{running}?stream=true"))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[-1]["type"], events[-1]["response"]["error"]["code"]) == (
        "response.failed",
        "server_error",
    )


def test_it_has_stayed_on_loopback_and_stopping_it_leaves_nothing(server, tripwire):
    stop(server, server.process.terminate)
    tripwire.check()
