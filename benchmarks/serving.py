"""A real server for the length of a benchmark, and timing it."""

import asyncio
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import psutil

from seriatim.cluster.cli.bench.client import run_load
from seriatim.cluster.cli.bench.report import summarise
from seriatim.cluster.cli.bench.workload import Workload
from seriatim.cluster.cli.target import Target

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = Workload(clients=2, input_tokens=8, output_tokens=4, requests=2)
Report = dict[str, Any]
_SETTLING_TOKENS = 12
_CATCH_UP_S = 2  # For Ray's housekeeping, after a pause.


@contextmanager
def server(model: str, flags: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "seriatim.cluster.cli", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next(
                filter(None, (re.search(r"ready at (\S+)\. ", line) for line in process.stdout or ())), None
            )
            if ready is None:
                sys.exit("the server did not start")
            yield ready[1], psutil.Process(process.pid)
        finally:
            process.terminate()
            process.communicate()


@contextmanager
def paused(process: psutil.Process) -> Iterator[None]:
    """An idle Ray takes a few percent of a small machine, which must not count against the other side."""
    family = [process, *process.children(recursive=True)]
    try:
        for member in family:
            member.suspend()
        yield
    finally:
        for member in family:
            member.resume()
    time.sleep(_CATCH_UP_S)


def measure(
    url: str, workload: Workload, prompts: list[list[int]] | None = None, cached: bool = False
) -> Report:
    prompts = prompts or workload.prompts(None)
    report = summarise(asyncio.run(run_load(Target(url), prompts, workload.clients, workload.output_tokens)))
    whole = report["output_tokens"] == len(prompts) * workload.output_tokens
    # Two random prompts may share their first token.
    if not whole or (report["cached_tokens"] > len(prompts)) != cached:
        sys.exit(f"the round is void, since tokens are missing or the cache did the unexpected: {report}")
    return report


class Pause(NamedTuple):
    """What streams saw of a call."""

    longest_s: float  # Between two tokens, from the call's start until a little after its end.
    step_s: float  # The median gap before it.
    call_s: float


async def pause_during(url: str, call: Callable[[], object], streams: int = 1) -> Pause:
    """The streams have short prompts, and are still short when the call is made."""
    arrivals: list[float] = []
    prompts = Workload(streams, 4, 0, streams).prompts(None)
    body = {"prompt": prompts, "max_tokens": 1500, "ignore_eos": True, "stream": True}

    async def wait_for_more(count: int) -> None:
        wanted = len(arrivals) + count
        while len(arrivals) < wanted:
            if reading.done():
                sys.exit(f"the round is void, since the streams ended early: {reading.exception()}")
            await asyncio.sleep(0.005)

    async def read() -> None:
        async with (
            Target(url).session() as session,
            session.post(f"{url}/v1/completions", json=body) as reply,
        ):
            async for line in reply.content:
                if line.startswith(b"data: {") and json.loads(line[6:])["choices"][0]["index"] == 0:
                    arrivals.append(time.perf_counter())

    reading = asyncio.create_task(read())
    await wait_for_more(_SETTLING_TOKENS)
    before = len(arrivals) - 1
    started = time.perf_counter()
    await asyncio.to_thread(call)
    call_s = time.perf_counter() - started
    await wait_for_more(_SETTLING_TOKENS // 2)
    reading.cancel()
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    return Pause(max(gaps[before:]), statistics.median(gaps[:before]), call_s)


def ratio(numerators: Iterable[float], denominators: Iterable[float]) -> str:
    """Taken within each round, since a machine's speed drifts."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def latency_ms(reports: list[Report], key: str) -> str:
    return f"{statistics.median(report[key]['p50'] for report in reports):,.0f}" if reports[0][key] else ""


def processor_s(process: psutil.Process) -> float:
    """Of a server and all that it has started."""
    total = 0.0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(member.cpu_times()[:2])
    return total


def wait_until_quiet(process: psutil.Process) -> None:
    """A server that has just started may still be loading its grammar engines."""
    for _ in range(60):
        before = processor_s(process)
        time.sleep(1)
        if processor_s(process) - before < 0.4:
            return
