"""Comments on a stream that is waiting. The model goes on only once the client has had one."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pytest

from seriatim.cluster.api.server import keep_alive
from seriatim.cluster.protocol.errors import unavailable
from tests.support.client import CHAT, events_of, user
from tests.support.dialects import script
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.messages import ask, create, with_sdk

GO = {"messages": user("Go."), "stream": True}


class Waiting(ScriptedSource):
    """It waits for a comment before its first token and before its third."""

    async def pace(self, position):
        if position in (0, 2):
            self.commented = asyncio.Event()
            await self.commented.wait()
            if self.error and not position:
                raise self.error


@pytest.fixture
def waiting(tiny, monkeypatch):
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_S", 0.01)
    api = InProcess(tiny, Waiting(), max_model_len=512)
    script(api, "One, two, three.")
    api.routes = api._app

    async def watched(scope, receive, send):
        async def watch(message):
            await send(message)
            if message.get("body", b"").startswith(b":") and hasattr(api.source, "commented"):
                api.source.commented.set()

        await api.routes(scope, receive, watch)

    api._app = watched
    return api


def test_comments_come_before_the_first_event_and_between_events_and_change_nothing(waiting):
    response = waiting.post(GO)
    assert response.text.startswith(": keep-alive\n")
    assert "}\n\n: keep-alive\n" in response.text
    assert (
        "".join(chunk["choices"][0]["delta"]["content"] for chunk in events_of(response))
        == "One, two, three."
    )


def test_with_no_ids_a_comment_is_a_block_of_its_own(waiting):
    waiting.routes.state.has_event_ids = False
    blocks = waiting.post(GO).text.split("\n\n")[:-1]
    assert blocks[0] == ": keep-alive"
    assert all(block == ": keep-alive" or block.startswith("data: ") for block in blocks)


def test_openais_and_anthropics_clients_read_past_them(waiting):
    async def read():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(waiting._app)) as session:
            sdk = openai.AsyncOpenAI(base_url=f"{waiting.url}/v1", api_key="none", http_client=session)
            chunks = await sdk.chat.completions.create(model="tiny", **GO)
            chat = "".join([chunk.choices[0].delta.content async for chunk in chunks])
            async with sdk.responses.stream(model="tiny", input="Go.") as events:
                return chat, (await events.get_final_response()).output_text

    message = ask(waiting, {"messages": user("Go.")}, stream=True)
    assert {*asyncio.run(read()), message["content"][0]["text"]} == {"One, two, three."}


def test_a_failure_after_a_comment_is_an_event(waiting):
    waiting.source.error = unavailable("no engine")
    assert events_of(waiting.post(GO)) == [waiting.source.error.body()]
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        with_sdk(waiting, lambda sdk: create(sdk, {"messages": user("Go.")}, stream=True))


def test_a_quick_failure_keeps_its_status_and_leaves_no_task(scripted, monkeypatch):
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_S", 3600)
    scripted.source.error = unavailable("no engine")

    async def send():
        async with scripted.session() as session:
            response = await session.post(CHAT, content=json.dumps(GO))
        await asyncio.sleep(0)
        return response.status_code, len(asyncio.all_tasks())

    assert asyncio.run(send()) == (503, 1)
