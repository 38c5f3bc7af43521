"""What the log says while requests are served."""

import asyncio
from types import SimpleNamespace

from seriatim.cluster.metrics import console
from seriatim.cluster.protocol.errors import bad_field
from tests.support.client import user


def test_a_refusal_gets_a_line_with_none_of_the_requests_text(scripted, lines):
    scripted.post({"messages": user("hush"), "logit_bias": {"hush": 1}})
    scripted.get("/hush")
    assert ["Refused" + line.partition("Refused")[2] for line in lines] == [
        "Refused /v1/chat/completions with 400: invalid_type in logit_bias",
        "Refused a request with 404: unknown_url",
    ]


def test_a_flood_of_refusals_is_counted(lines):
    clock = SimpleNamespace(now=0)
    log = console.RefusalLog(lambda: clock.now)
    for _ in range(console.MOST_REFUSAL_LINES + 7):
        log.note(bad_field("n", "is wrong"), "a route")
    clock.now = console.PERIOD_S
    log.flush()
    assert len(lines) == console.MOST_REFUSAL_LINES + 1
    assert lines[-1].endswith("Refused 7 more requests")


def test_throughput_is_logged_only_for_a_period_with_work(scripted, lines, monkeypatch):
    monkeypatch.setattr(console, "PERIOD_S", 0)
    scripted.source.tokens = [70, 71]

    async def run():
        task = asyncio.create_task(console.log_throughput(scripted.service.metrics, list))
        for _ in range(5):
            await asyncio.sleep(0)
        assert not lines
        async with scripted.session() as session:
            await session.post("/v1/completions", json={"prompt": "hush"})
        await asyncio.sleep(0.01)
        task.cancel()

    asyncio.run(run())
    assert lines
    assert all("Prompt: " in line and "Output: " in line for line in lines)
