import asyncio

import pytest

from seriatim.cluster.runtime.proxy import slow_readers
from seriatim.cluster.runtime.proxy.slow_readers import MAX_BACKLOG_BYTES, MAX_LAG_S, SlowReaders
from tests.simulator.machine import Loop

MESSAGE = b"x" * (1 << 16)


def relay(num_messages, make_s, read_s, header=(b"content-type", b"text/event-stream; charset=utf-8")):
    """How many messages were made and read, and whether the reader saw the end. The clock is fake."""
    made = []
    read = []

    async def proxy(scope, receive, send):
        gone = asyncio.create_task(receive())
        await send({"type": "http.response.start", "headers": [header]})
        while len(made) < num_messages and not gone.done():
            made.append({"body": MESSAGE, "number": len(made), "more_body": len(made) + 1 < num_messages})
            await send(made[-1])
            await asyncio.sleep(make_s)
        gone.cancel()

    async def client(message):
        if "body" in message:
            await asyncio.sleep(read_s)
            read.append(message)

    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(SlowReaders().watch(proxy, {"type": "http"}, asyncio.Event().wait, client))
    assert read == made[: len(read)]
    return len(made), len(read)


@pytest.mark.parametrize(
    ("count", "make_s", "read_s"), [(500, 0, 0.01), (20, 0.1, 600)], ids=["a large burst", "a small backlog"]
)
def test_a_reader_who_is_behind_in_only_bytes_or_time_gets_everything(count, make_s, read_s):
    assert relay(count, make_s, read_s) == (count, count)


def test_a_stalled_reader_is_cut_off_and_the_stream_is_told_to_stop():
    made, read = relay(10_000, 1, 1e6)
    assert (made, read) == (MAX_BACKLOG_BYTES // len(MESSAGE) + 1, 0)


def test_a_finished_stream_is_not_kept_for_a_stalled_reader_either():
    assert relay(500, 0, 3 * MAX_LAG_S) == (500, 0)


def test_a_small_whole_reply_passes_untouched():
    assert relay(20, 0, 600, (b"content-length", b"%d" % (20 * len(MESSAGE)))) == (20, 20)


def test_a_large_whole_reply_is_kept_only_for_a_reader_who_goes_on_reading(monkeypatch):
    length = (b"content-length", b"%d" % (500 * len(MESSAGE)))
    assert relay(500, 0, 1, length) == (500, 500)
    assert relay(500, 0, 600, length) == (500, 0)
    monkeypatch.setattr(slow_readers, "MAX_TOTAL_BYTES", MAX_BACKLOG_BYTES)
    assert relay(500, 0, 1, length)[1] < 30
