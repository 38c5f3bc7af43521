"""With two engines: the pause after a kill, what routing by prefix saves, and a stream beside huge prompts.

python benchmarks/failover.py [--rounds N]
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import httpx
import psutil

from seriatim.cluster.cli.bench.client import run_load
from seriatim.cluster.cli.bench.workload import TOKEN_RANGE
from seriatim.cluster.cli.target import Target
from serving import server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = ["--data-parallel-size", "2", "--max-model-len", "2048"]
_ROUTE = "/v1/completions"
_PROMPT_TOKENS = 480
_KILL_AT = 32  # So 512 tokens, and any that were on their way, are computed again.
_PREFIXES = 12
_PREFIX_TOKENS = 256
_OWN_TOKENS = 32
_USES = 6
_CLIENTS = 4


def _stream(
    client: httpx.Client, prompt: list[int], harm: Callable[[], Any]
) -> tuple[list[Any], list[float]]:
    """Its chunks, and when each came."""
    body = {"prompt": prompt, "max_tokens": 128, "ignore_eos": True, "seed": 1, "logprobs": 0, "stream": True}
    chunks = []
    times = [time.perf_counter()]
    rest = b""
    with client.stream("POST", _ROUTE, json=body) as response:
        for data in response.raise_for_status().iter_bytes():
            *events, rest = (rest + data).split(b"\n\n")
            for event in (event for event in events if event != b"data: [DONE]"):
                chunks.append(json.loads(event.partition(b"data: ")[2])["choices"])
                times.append(time.perf_counter())
                if len(chunks) == _KILL_AT:
                    harm()
    return chunks, times


def _longest_pause(times: list[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(times[1:]))


def _kill(client: httpx.Client, root: psutil.Process, title: str) -> tuple[float, float]:
    """The pause, and the first token's time, which is what computing the prompt costs with no failure."""
    while client.get("/health").json().get("ready_engines") != 2:
        time.sleep(1)
    processes = [each for each in root.children(recursive=True) if " ".join(each.cmdline()).startswith(title)]
    before = {each: sum(each.cpu_times()[:2]) for each in processes}
    prompt = random.choices(TOKEN_RANGE, k=_PROMPT_TOKENS)

    def kill_the_busier() -> None:
        max(processes, key=lambda each: sum(each.cpu_times()[:2]) - before[each]).kill()

    chunks, times = _stream(client, prompt, kill_the_busier)
    if chunks != _stream(client, prompt, lambda: None)[0]:
        sys.exit("a stream changed")
    time.sleep(5)  # Until /health has had time to notice.
    return _longest_pause(times), times[1] - times[0]


def _beside_huge_prompts(client: httpx.Client) -> tuple[float, float]:
    huge = {"prompt": "The tide comes in. " * 55_000, "truncate_prompt_tokens": 4, "max_tokens": 1}
    with ThreadPoolExecutor(4) as pool:

        def send() -> None:
            sent.extend(pool.submit(client.post, _ROUTE, json=huge) for _ in range(4))

        sent: list[Any] = []
        beside = _longest_pause(_stream(client, [5], send)[1])
        for reply in sent:
            reply.result().raise_for_status()
    return beside, _longest_pause(_stream(client, [5], lambda: None)[1])


def _shared_prefixes(url: str, seed: int) -> tuple[float, float]:
    """The share of prompt tokens that were cached, and the seconds that all requests took."""
    draw = random.Random(seed)
    prefixes = [draw.choices(TOKEN_RANGE, k=_PREFIX_TOKENS) for _ in range(_PREFIXES)]
    prompts = [prefix + draw.choices(TOKEN_RANGE, k=_OWN_TOKENS) for prefix in prefixes * _USES]
    draw.shuffle(prompts)
    timings = asyncio.run(run_load(Target(url), prompts, _CLIENTS, output_tokens=4))
    if failed := [timing.error for timing in timings if timing.error]:
        sys.exit(failed[0])
    seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    return sum(timing.cached_tokens for timing in timings) / sum(map(len, prompts)), seconds


def _row(name: str, pairs: list[tuple[float, float]]) -> None:
    ratios = [first / second for first, second in pairs]
    first, second = (statistics.median(column) for column in zip(*pairs, strict=True))
    spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {name} | {first:.2f} (at most {max(pairs)[0]:.2f}) | {second:.2f} | {spread} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    with (
        server(MODEL, FLAGS) as (url, root),
        httpx.Client(base_url=url, timeout=300, trust_env=False) as client,
    ):
        _row("Beside huge prompts", [_beside_huge_prompts(client) for _ in rounds])
        with server(MODEL, [*FLAGS, "--routing-policy", "round_robin"]) as (other, _):
            runs = [(_shared_prefixes(url, seed), _shared_prefixes(other, seed)) for seed in rounds]
        for index, name in enumerate(("Cached share", "Seconds")):
            _row(f"{name}, by prefix and in turn", [(ours[index], theirs[index]) for ours, theirs in runs])
        for title in ("ray::Worker", "ray::ServeReplica:default:Engine"):
            _row(f"Pause after killing {title}", [_kill(client, root, title) for _ in rounds])


if __name__ == "__main__":
    main()
