"""A burst at the proxy, on a fake clock, in front of a Serve that takes one request at a time."""

import asyncio

from seriatim.cluster.runtime.proxy.pacing import WINDOW, Pacer
from tests.simulator.machine import Loop

INTAKE_S = 0.03


def waits_during_a_burst(count, probes):
    """How long each probe took, in the time that Serve takes over one request. Every reply is slow."""

    async def run():
        turn = asyncio.Lock()
        now = asyncio.get_running_loop().time

        async def serve(scope, receive, send):
            async with turn:
                await asyncio.sleep(INTAKE_S)
            await asyncio.sleep(1000 if scope["path"] == "/app/slow" else 0)
            await send({"type": "http.response.start"})

        async def ask(path, key=b"greedy"):
            started = now()
            replies = asyncio.Queue()
            await pacer({"path": path, "headers": [(b"authorization", key)]}, None, replies.put)
            assert replies.qsize() == 1
            return (now() - started) / INTAKE_S

        pacer = Pacer(serve, "/app")
        burst = [asyncio.create_task(ask("/app/slow")) for _ in range(count)]
        await asyncio.sleep(1)
        for task in burst[100:200]:
            task.cancel()
        waits = [await ask(*probe) for probe in probes]
        slowest = max(await asyncio.gather(*burst[200:]))
        assert slowest < 1000 / INTAKE_S + 1.1 * count
        return waits

    with asyncio.Runner(loop_factory=Loop) as runner:
        return runner.run(run())


def test_health_and_metrics_wait_for_one_window_and_not_for_the_burst():
    assert max(waits_during_a_burst(1500, [("/app/health",), ("/app/metrics/",)])) <= WINDOW + 3


def test_another_key_takes_turns_with_the_burst():
    assert max(waits_during_a_burst(1500, [("/app/v1/models", b"other")] * 3)) <= 2 * WINDOW + 3
