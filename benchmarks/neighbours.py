"""What one client can do to the others: a small request's wait, /health's wait, and a large reply's memory.

python benchmarks/neighbours.py [--model MODEL]
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import psutil

from serving import SMOLLM2, server, wait_until_quiet

_PATH = "/v1/completions"
_SMALL = {"prompt": "The capital of France is", "max_tokens": 1}
_WATCH_S = 12


def _tokens(count: int) -> list[int]:
    return random.choices(range(100, 300), k=count)


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def ask(self, body: dict[str, Any] | None, path: str = _PATH) -> int:
        """Returns the reply's size."""
        async with self._session.request("POST" if body else "GET", path, json=body) as response:
            response.raise_for_status()
            return sum([len(part) async for part in response.content.iter_any()])

    async def waits_beside(self, load: Awaitable[Any], body: Any, *paths: str, most_s: float) -> list[float]:
        """Of one probe after another, until the load has ended or the time is up."""
        task = asyncio.ensure_future(load)
        deadline = time.monotonic() + most_s
        waits = []
        await asyncio.sleep(0.3)
        while not task.done() and time.monotonic() < deadline:
            for path in paths:
                sent = time.monotonic()
                await self.ask(body, path)
                waits.append(time.monotonic() - sent)
            await asyncio.sleep(0.2)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        await asyncio.sleep(2)
        return waits

    async def urgent_flow(self) -> None:
        async def repeat() -> None:
            while True:
                await self.ask({"prompt": _tokens(8), "max_tokens": 16, "ignore_eos": True, "priority": -1})

        await asyncio.gather(*(repeat() for _ in range(300)))


def _memory_of(process: psutil.Process) -> int:
    """Shared pages count once."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


async def _peak(process: psutil.Process, load: Awaitable[list[int]]) -> tuple[int, int]:
    peak = 0
    task = asyncio.ensure_future(load)
    while not task.done():
        peak = max(peak, await asyncio.to_thread(_memory_of, process))
    return sum(task.result()), peak


async def _run(url: str, process: psutil.Process) -> None:
    options: dict[str, Any] = {
        "connector": aiohttp.TCPConnector(limit=0),
        "timeout": aiohttp.ClientTimeout(600),
    }
    async with aiohttp.ClientSession(url, **options) as session:
        client = Client(session)
        endless = {"max_tokens": 2000, "ignore_eos": True}
        loads: dict[str, Callable[[], Awaitable[Any]]] = {
            "Nothing": lambda: asyncio.sleep(3),
            "1,024 choices": lambda: client.ask({"prompt": _tokens(8), "n": 1024, **endless}),
            "1,024 prompts": lambda: client.ask({"prompt": [_tokens(16) for _ in range(1024)], **endless}),
            "300 urgent clients": client.urgent_flow,
            "A scored prompt of 4,000 tokens": lambda: client.ask(
                {"prompt": _tokens(4000), "prompt_logprobs": 0}
            ),
        }
        print("| A small request beside | Median wait, s | Worst, s |\n|---|---|---|")
        for name, load in loads.items():
            waits = await client.waits_beside(load(), _SMALL, _PATH, most_s=_WATCH_S)
            print(f"| {name} | {statistics.median(waits):.2f} | {max(waits):.2f} |", flush=True)

        burst = asyncio.gather(*(client.ask(_SMALL) for _ in range(1500)))
        started = time.monotonic()
        waits = await client.waits_beside(burst, None, "/health", "/metrics", most_s=600)
        print(
            f"\nIn a burst of 1,500 that took {time.monotonic() - started:.0f} s, /health and /metrics",
            end=" ",
        )
        print(f"took {statistics.median(waits):.2f} s, and at worst {max(waits):.2f} s.\n")

        scored = {"prompt": _tokens(2000), "prompt_logprobs": 20, "n": 64, "max_tokens": 1}
        await client.ask(scored | {"n": 1, "prompt_logprobs": 0})  # The KV cache's pages are touched now.
        before = _memory_of(process)
        for count in (1, 3):
            size, peak = await _peak(process, asyncio.gather(*(client.ask(scored) for _ in range(count))))
            growth = peak - before
            print(f"{count} at once: {size >> 20} MiB took {growth >> 20} MiB, {growth / size:.2f}×.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    with server(parser.parse_args().model, ["--log-level", "warning"]) as (url, process):
        wait_until_quiet(process)
        asyncio.run(_run(url, process))


if __name__ == "__main__":
    main()
