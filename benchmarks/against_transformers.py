"""Seriatim over HTTP against transformers' batched float32 `generate`, in alternating rounds of one run.

python benchmarks/against_transformers.py [--workloads batch ...] [--rounds N] [-- FLAGS FOR THE SERVER]
"""

import argparse
import asyncio
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

from seriatim.cluster.bench.client import run_load
from seriatim.cluster.bench.report import summarise
from seriatim.cluster.bench.workload import WORKLOADS, Workload
from seriatim.cluster.target import Target
from serving import server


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


def time_seriatim(url: str, workload: Workload, prompts: list[list[int]]) -> dict[str, Any]:
    report = summarise(asyncio.run(run_load(Target(url), prompts, workload.clients, workload.output_tokens)))
    whole = report["output_tokens"] == len(prompts) * workload.output_tokens
    if not whole or report["cached_tokens"]:
        sys.exit(f"the round is void, since tokens are missing or came from the cache: {report}")
    return report


def time_transformers(model: Any, workload: Workload, prompts: list[list[int]]) -> float:
    lengths = {"min_new_tokens": workload.output_tokens, "max_new_tokens": workload.output_tokens}
    started, tokens = time.perf_counter(), 0
    for batch in torch.tensor(prompts).split(workload.clients):
        tokens += model.generate(
            batch, attention_mask=torch.ones_like(batch), do_sample=False, **lengths
        ).numel()
    return tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("flags", nargs="*", help="Flags for seriatim serve, after --.")
    arguments = parser.parse_args()

    with server(arguments.model, arguments.flags) as (url, process):
        peer = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        warm_up = Workload(clients=2, input_tokens=8, output_tokens=4, requests=2)
        time_seriatim(url, warm_up, warm_up.prompts(None))
        time_transformers(peer, warm_up, warm_up.prompts(None))

        print("| workload | Seriatim | transformers | ratio (range) | first token, ms | per token, ms |")
        print("|---|---|---|---|---|---|")
        for name in arguments.workloads:
            workload, reports, theirs = WORKLOADS[name], [], []
            for _ in range(arguments.rounds):
                prompts = workload.prompts(None)
                reports.append(time_seriatim(url, workload, prompts))
                with paused(process):
                    theirs.append(time_transformers(peer, workload, prompts))
                time.sleep(2)  # Ray catches up on its housekeeping.
            print(row(name, reports, theirs), flush=True)


def row(name: str, reports: list[dict[str, Any]], theirs: list[float]) -> str:
    def latency(key: str) -> str:
        return f"{statistics.median(report[key]['p50'] for report in reports):.0f}" if reports[0][key] else ""

    ours = [report["total_tokens_per_s"] for report in reports]
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return (
        f"| {name} | {statistics.median(ours):.0f} | {statistics.median(theirs):.0f} "
        f"| {statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {latency('first_token_ms')} | {latency('per_token_ms')} |"
    )


if __name__ == "__main__":
    main()
