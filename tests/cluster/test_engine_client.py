"""The ingress's deadlines, against an engine that misbehaves."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from seriatim.cluster import engine_client
from seriatim.cluster.engine.request import Choice, EngineRequest
from seriatim.cluster.errors import RequestError
from seriatim.cluster.output.chunk import Chunk
from seriatim.cluster.output.receiver import Inbox
from seriatim.cluster.text.pipeline import TextOptions
from seriatim.cluster.text.reply import Reply
from seriatim.cluster.text.vocabulary import Vocabulary
from seriatim.workers.params import SamplingParams
from seriatim.workers.plan import TokenRecord


@pytest.fixture(autouse=True)
def short_deadlines(monkeypatch):
    for name in ("_SHORTFALL_S", "_HEALTH_TIMEOUT_S", "_PATIENCE_S"):
        monkeypatch.setattr(engine_client, name, 0.01)


async def never(*arguments):
    await asyncio.Event().wait()


def run(generate, status=never):
    """The text that arrived, and the error that ended it."""
    inbox, texts = Inbox(None), []

    @asynccontextmanager
    async def open_request(request_id, num_choices):
        yield inbox

    def method(function):
        return SimpleNamespace(remote=lambda *arguments: asyncio.ensure_future(function(inbox)))

    async def consume():
        engine = SimpleNamespace(generate=method(generate), status=method(status))
        client = engine_client.EngineClient(engine, SimpleNamespace(open=open_request), "fp")
        request = EngineRequest("r", (Choice((0,), SamplingParams(5)),))
        async for events in client.events(Reply(request, Vocabulary([b"a"]), TextOptions())):
            texts.extend(event.text for event in events)

    with pytest.raises(RequestError) as caught:
        asyncio.run(consume())
    return "".join(texts), caught.value


def test_tokens_that_never_arrive_are_an_error_and_not_a_short_reply():
    async def generate(inbox):
        inbox.put(Chunk("r", 0, 0, 0, (TokenRecord(0), TokenRecord(0))))
        return (5,)

    text, error = run(generate)
    assert (text, error.message) == ("aa", "the engine sent 5 tokens, and not all of them arrived")


def test_tokens_before_a_failed_position_are_sent_first():
    async def generate(inbox):
        inbox.put(Chunk("r", 0, 0, 0, (TokenRecord(0), TokenRecord(-1, failure="overflow"))))
        return (2,)

    text, error = run(generate)
    assert (text, error.status) == ("a", 500)
    assert "not finite" in error.message


def test_a_request_does_not_wait_for_ever_for_an_engine():
    assert run(never)[1].status == 503
