import asyncio
import math
from types import SimpleNamespace

import pytest

from seriatim.cluster.client import engine_client
from seriatim.cluster.client.coalescing import gap_s
from seriatim.cluster.client.resumable_request import ResumableRequest
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.cluster.text.output_processor import OutputProcessor
from seriatim.cluster.text.pipeline import TextOptions
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import TokenRecord
from tests.simulator.load import VOCABULARY
from tests.simulator.machine import Loop

A, B = (VOCABULARY.pieces.index(piece) for piece in (b"a", b"b"))


def sent(monkeypatch, script, choices=1, stop=(), deadline=math.inf, **settings):
    """Each message's time and number of tokens, beside a crowd. A line is a time, a choice and a record."""

    class Scripted(ResumableRequest):
        async def run(self):
            counts = [0] * choices
            for time, choice, record in script:
                await asyncio.sleep(time - loop.time())
                if record is None:
                    return self.fail(RequestError("lost"))
                self._chunks.append(Chunk("r", 0, choice, counts[choice], (record,)))
                counts[choice] += 1
                self._news.set()
            return None

    async def read():
        client = engine_client.EngineClient(SimpleNamespace(), None, None, Settings(model="m", **settings), 2)
        client._requests |= dict.fromkeys(range(99))
        request = EngineRequest("r", (Choice((1,), SamplingParams(9)),) * choices)
        reply = OutputProcessor(request, VOCABULARY, TextOptions(stop))
        reply.deadline = deadline
        try:
            async for events in client.events(reply):
                messages.append((round(loop.time(), 3), sum(len(event.tokens) for event in events)))
        except RequestError:
            messages.append("error")

    monkeypatch.setattr(engine_client, "ResumableRequest", Scripted)
    loop = Loop()
    messages = []
    loop.run_until_complete(read())
    return messages


def tokens(*times, choice=0):
    return [(time, choice, TokenRecord(A)) for time in times]


def finish(time, choice=0):
    return time, choice, TokenRecord(A, finish="length")


def test_later_tokens_go_together_and_none_waits_for_the_next(monkeypatch):
    script = [*tokens(0.1, 0.2, 0.3, 2, 2.1), finish(2.2)]
    assert sent(monkeypatch, script) == [(0.1, 1), (0.6, 2), (2, 1), (2.2, 2)]


@pytest.mark.parametrize("settings", [{"max_stream_delay_s": 0}, {"device": "cuda"}])
def test_without_a_delay_each_goes_as_it_comes(monkeypatch, settings):
    assert sent(monkeypatch, [*tokens(0.1, 0.2), finish(0.3)], **settings) == [(0.1, 1), (0.2, 1), (0.3, 1)]


def test_no_choices_first_token_or_finish_waits(monkeypatch):
    script = [*tokens(0.1, 0.15), *tokens(0.2, 0.25, choice=1), finish(0.3, 1), finish(0.35)]
    assert sent(monkeypatch, script, choices=2) == [(0.1, 1), (0.2, 2), (0.3, 2), (0.35, 1)]


def test_a_stop_string_ends_the_reply_at_once(monkeypatch):
    assert sent(monkeypatch, [*tokens(0.1, 0.2), (0.3, 0, TokenRecord(B))], stop=("b",)) == [
        (0.1, 1),
        (0.3, 1),
    ]


def test_held_tokens_go_before_an_error(monkeypatch):
    assert sent(monkeypatch, [*tokens(0.1, 0.2), (0.3, 0, None)]) == [(0.1, 1), (0.3, 1), "error"]


def test_nothing_is_held_as_a_deadline_nears(monkeypatch):
    script = [*tokens(0.1, 0.2, 0.7, 0.8), finish(0.9)]
    assert sent(monkeypatch, script, deadline=1) == [(0.1, 1), (0.5, 1), (0.7, 1), (0.8, 1), (0.9, 1)]


def test_a_few_streams_or_many_cores_hardly_wait():
    assert gap_s(1, 2, 0.5, is_direct=False) == gap_s(32, 64, 0.5, is_direct=False) < 0.01
    assert gap_s(32, 2, 0.5, is_direct=True) < 0.03
