"""A long run on two Ray nodes, with random kills, freezes and disconnects under mixed load.

One client is greedy, and another notes how long a small request waits for its first token beside it.

python -m tests.soak [--minutes 20] [--seed 0]

It fails if a stream that was read to its end is not its undisturbed run, or if memory grows.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
from ray import serve

from seriatim.cluster import local_ray
from seriatim.cluster.runtime.ports import free_port
from tests.support import checkpoints
from tests.support.client import COMPLETIONS
from tests.support.load import LIMITS, Load, undisturbed
from tests.support.on_ray import App, descendants, is_gone, num_ready, second_node, wait_until

ENGINE = "ray::ServeReplica:soak:Engine"
WORKER = "ray::Worker"
OUTPUT = "ray::OrderedOutput"
HARMS = [(title, how) for title in (ENGINE, WORKER, OUTPUT) for how in ("kill", "kill", "suspend")]
WATCHED = [
    ENGINE,
    WORKER,
    "ray::ServeReplica:soak:Ingress",
    "ray::ServeReplica:soak:ResponseStore",
    "ray::Proxy",
]
SETTINGS = {"data_parallel_size": 2, "max_replicas_per_node": 1, "threads_per_worker": 1}
# Caches this small are full within a minute, so that filling them does not look like a leak.
SETTINGS |= {"num_gpu_blocks_override": 150, "response_store_bytes": 1 << 20, "health_timeout_s": 6}
MAX_GROWTH = 1.03


class Leavers(Load):
    """Clients that hang up at a random moment."""

    async def _stream(self, session, name):
        try:
            return await asyncio.wait_for(super()._stream(session, name), random.expovariate(1))
        except TimeoutError:
            return "left"


class Greedy(Load):
    """It asks for a thousand urgent choices, again and again, and hangs up after a while."""

    async def _stream(self, session, name):
        body = {"prompt": [5], "n": 1024, "max_tokens": 600, "ignore_eos": True, "priority": -1}
        with contextlib.suppress(TimeoutError, httpx.TransportError):
            await asyncio.wait_for(session.post(COMPLETIONS, json=body), 5)
        await asyncio.sleep(5)
        return "left"


class Probe(Load):
    """`waits` has when each small request was sent, and how long it took."""

    def __init__(self, client):
        super().__init__(client, {}, ["probe"])
        self.waits = []

    async def _stream(self, session, name):
        sent = time.monotonic()
        response = await session.post(COMPLETIONS, json={"prompt": [6], "max_tokens": 1})
        self.waits.append((sent, time.monotonic() - sent))
        await asyncio.sleep(0.2)
        return "whole" if response.status_code == 200 else f"probe: {response.text}"

    def worst(self, outages=()):
        """Of those that met none of these spans of time."""
        return max(
            wait
            for sent, wait in self.waits
            if not any(sent < end and start < sent + wait for start, end in outages)
        )


def harm_and_watch(app, node, minutes, draw):
    """The head's engine is spared after the first tenth, so that it is warm when its memory is followed."""
    started = time.monotonic()
    harms = Counter()
    memory = defaultdict(lambda: defaultdict(list))
    outages = []
    while (quarter := int((time.monotonic() - started) / (15 * minutes))) < 4:
        time.sleep(draw.uniform(2, 10))
        on_node = set(descendants("", node.pid))
        for title in WATCHED:
            (process,) = set(descendants(title)) - on_node
            memory[title][quarter].append(process.memory_info().rss >> 20)
        title, how = draw.choice(HARMS)
        is_any = title == OUTPUT or time.monotonic() - started < 6 * minutes
        victim = draw.choice([p for p in descendants(title) if p in on_node or is_any])
        resident = [memory[each][quarter][-1] for each in WATCHED]
        print(f"{time.monotonic() - started:5.0f} s, {resident} MiB: {how} {title}", flush=True)
        harms[f"{how} {title.rpartition(':')[2]}"] += 1
        harmed = time.monotonic()
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(victim, how)()
        wait_until(lambda: is_gone(victim), "it has been ended", 180)  # noqa: B023
        time.sleep(2)
        wait_until(lambda: num_ready(app) == 2, "both engines are ready", 180)
        outages.append((harmed, time.monotonic()))
    return harms, memory, outages


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as name,
        local_ray() as address,
        second_node(address, Path(name)) as node,
    ):
        (folder := Path(name) / "model").mkdir()
        expected = undisturbed(model := checkpoints.build(folder, "llama", checkpoints.byte_level_tokenizer))
        quiet = {"log_level": "ERROR", "enable_access_log": False}
        serve.start(proxy_location="HeadOnly", http_options={"port": port}, logging_config=quiet)
        with App(SimpleNamespace(url=f"http://127.0.0.1:{port}"), "soak", model, **SETTINGS, **LIMITS) as app:
            wait_until(lambda: num_ready(app) == 2, "both engines are ready", 180)
            with (
                Load(app, expected) as readers,
                Leavers(app, expected) as leavers,
                Greedy(app, {}, ["greedy"], warm=False),
                Probe(app) as probe,
            ):
                harms, memory, outages = harm_and_watch(
                    app, node, arguments.minutes, random.Random(arguments.seed)
                )
            wait_until(
                lambda: not any(each.num_used_blocks for each in app.statuses().values()), "all is freed"
            )

    outcomes = readers.outcomes + leavers.outcomes + probe.outcomes
    print(
        f"Worst wait of a small request: {probe.worst(outages):.2f} s, or {probe.worst():.2f} s with failures"
    )
    print(f"Harms: {dict(harms)}\nStreams: {dict(outcomes)}\nMiB resident, in quarters 2, 3 and 4:")
    is_flat = True
    for title, quarters in memory.items():
        medians = [statistics.median(quarters[quarter]) for quarter in (1, 2, 3)]
        is_flat &= medians[-1] <= MAX_GROWTH * medians[0]
        print(f"  {title}: {medians}")
    return 0 if is_flat and set(outcomes) == {"whole", "left"} else 1


if __name__ == "__main__":
    sys.exit(main())
