"""Throughput over eight adapters against the base model's, and what loading an adapter does to streams.

python benchmarks/adapters.py [--model NAME] [--rounds N]

The targets are 0.85 of the throughput, and no pause of more than a step. Every adapter has rank 16, on every
projection.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx
import torch

from seriatim.cluster.cli.bench.client import run_load
from seriatim.cluster.cli.bench.report import summarise
from seriatim.cluster.cli.bench.workload import WORKLOADS
from seriatim.cluster.cli.target import Target
from seriatim.cluster.trainer import Model
from serving import SMOLLM2, WARM_UP, measure, pause_during, ratio, server, wait_until_quiet

BATCH = WORKLOADS["batch"]
_NUM_ADAPTERS = 8
_FLAGS = ["--enable-lora", "--allow-runtime-lora-updating", "--max-stream-delay-s", "0"]


def _write_adapters(model: str, folders: list[Path]) -> None:
    adapted = Model.from_pretrained(model).add_adapter(rank=16)
    for folder in folders:
        for tensor in adapted.adapter_tensors().values():
            torch.nn.init.normal_(tensor, std=0.01)
        adapted.save_pretrained(folder)


async def _tokens_per_s(url: str, names: list[str]) -> float:
    """The clients are dealt out to those models."""
    prompts = BATCH.prompts(None)
    loads = (
        run_load(Target(url, name), prompts[index :: len(names)], BATCH.clients, BATCH.output_tokens)
        for index, name in enumerate(names)
    )
    report = summarise([timing for timings in await asyncio.gather(*loads) for timing in timings])
    if report["output_tokens"] != len(prompts) * BATCH.output_tokens:
        sys.exit(f"the round is void, since tokens are missing: {report}")
    return report["total_tokens_per_s"]


def _load(client: httpx.Client, folder: Path) -> None:
    body = {"lora_name": folder.name, "lora_path": str(folder)}
    client.post("/v1/load_lora_adapter", json=body).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names = [f"adapter-{number}" for number in range(_NUM_ADAPTERS)]
    with tempfile.TemporaryDirectory() as root:
        _write_adapters(arguments.model, folders := [Path(root, name) for name in names])
        with (
            server(arguments.model, _FLAGS) as (url, process),
            httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
        ):
            measure(url, WARM_UP)
            wait_until_quiet(process)
            pauses, idle = [], []
            for each in folders:
                pauses.append(asyncio.run(pause_during(url, partial(_load, client, each), 32)))
                idle.append(asyncio.run(pause_during(url, partial(time.sleep, pauses[-1].call_s), 32)))
            sides = (names, [arguments.model])
            rates = [
                [asyncio.run(_tokens_per_s(url, side)) for side in sides] for _ in range(arguments.rounds)
            ]
    print("| Case | Figure | Against | Ratio (range) |\n|---|---|---|---|")
    for case, pairs in {
        "Tokens/s of 32 clients over 8 adapters, against the base model": rates,
        "Longest gap of 32 streams while an adapter loads, in ms, against a step": [
            (1000 * each.longest_s, 1000 * each.step_s) for each in pauses
        ],
        "The same, against the longest gap in as long a time with no load": [
            (1000 * each.longest_s, 1000 * other.longest_s) for each, other in zip(pauses, idle, strict=True)
        ],
    }.items():
        ours, others = zip(*pairs, strict=True)
        cells = [f"{statistics.median(each):.0f}" for each in (ours, others)]
        print(f"| {case} | {' | '.join(cells)} | {ratio(ours, others)} |")


if __name__ == "__main__":
    main()
