"""Seriatim over HTTP against transformers' batched float32 `generate`, in alternating rounds of one run.

python benchmarks/against_transformers.py [--workloads batch ...] [--rounds N] [-- FLAGS FOR THE SERVER]
"""

import argparse
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from seriatim.cluster.cli.bench.workload import WORKLOADS, Workload
from serving import SMOLLM2, WARM_UP, Report, latency_ms, measure, paused, ratio, server


def time_transformers(model: Any, workload: Workload, prompts: list[list[int]]) -> float:
    lengths = {"min_new_tokens": workload.output_tokens, "max_new_tokens": workload.output_tokens}
    started = time.perf_counter()
    tokens = 0
    for batch in torch.tensor(prompts).split(workload.clients):
        tokens += model.generate(
            batch, attention_mask=torch.ones_like(batch), do_sample=False, **lengths
        ).numel()
    return tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("flags", nargs="*", help="Flags for seriatim serve, after --.")
    arguments = parser.parse_args()

    with server(arguments.model, arguments.flags) as (url, process):
        peer = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        measure(url, WARM_UP)
        time_transformers(peer, WARM_UP, WARM_UP.prompts(None))

        print("| workload | Seriatim | transformers | ratio (range) | first token, ms | per token, ms |")
        print("|---|---|---|---|---|---|")
        for name in arguments.workloads:
            workload = WORKLOADS[name]
            reports = []
            theirs = []
            for _ in range(arguments.rounds):
                prompts = workload.prompts(None)
                reports.append(measure(url, workload, prompts))
                with paused(process):
                    theirs.append(time_transformers(peer, workload, prompts))
            print(row(name, reports, theirs), flush=True)


def row(name: str, reports: list[Report], theirs: list[float]) -> str:
    ours = [report["total_tokens_per_s"] for report in reports]
    return (
        f"| {name} | {statistics.median(ours):.0f} | {statistics.median(theirs):.0f} | {ratio(ours, theirs)} "
        f"| {latency_ms(reports, 'first_token_ms')} | {latency_ms(reports, 'per_token_ms')} |"
    )


if __name__ == "__main__":
    main()
