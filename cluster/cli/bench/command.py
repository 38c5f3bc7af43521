"""The `seriatim bench` command."""

import argparse
import asyncio
import dataclasses
import json
import sys

from seriatim.cluster.cli.bench.workload import TOKEN_RANGE, WORKLOADS, Workload
from seriatim.cluster.cli.remote import add_target, positive, read_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_target(parser)
    add(
        "--workload",
        choices=WORKLOADS,
        default="batch",
        help="What the next four default to. Default: batch.",
    )
    add("--clients", type=positive, help="Requests open at once.")
    add("--input-tokens", type=positive, help="Tokens in each prompt.")
    add("--output-tokens", type=positive, help="Tokens in each answer.")
    add("--requests", type=positive, help="Requests in all. By default, at least one a client.")
    add("--temperature", type=float, default=0.0, help="Default: 0.")
    add("--seed", type=int, help="Repeat a run's prompts, which a prefix cache will then hold.")
    add("--vocab-size", type=positive, help="Draw prompts from this many ids, for a very small vocabulary.")
    add("--json", action="store_true", help="Print the report as JSON.")


def run(arguments: argparse.Namespace) -> int:
    from seriatim.cluster.cli.bench.client import run_load
    from seriatim.cluster.cli.bench.report import as_text, summarise
    from seriatim.cluster.cli.target import TargetError

    preset = dataclasses.asdict(WORKLOADS[arguments.workload])
    preset["requests"] = max(preset["requests"], arguments.clients or 0)
    workload = Workload(**{name: getattr(arguments, name) or value for name, value in preset.items()})
    target = read_target(arguments)
    ids = range(arguments.vocab_size) if arguments.vocab_size else TOKEN_RANGE

    def progress(count: int) -> None:
        if sys.stderr.isatty():
            print(f"{count} of {workload.requests} done", end="\r", file=sys.stderr, flush=True)

    try:
        (warm_up,) = asyncio.run(run_load(target, Workload(1, 4, 2, 1).prompts(None, ids), 1, 2))
        if warm_up.error:
            raise TargetError(f"the first request failed: {warm_up.error}")
        prompts = workload.prompts(arguments.seed, ids)
        load = run_load(
            target, prompts, workload.clients, workload.output_tokens, arguments.temperature, progress
        )
        report = {**summarise(asyncio.run(load)), "workload": dataclasses.asdict(workload)}
    except TargetError as error:
        print(f"seriatim: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(report, indent=2) if arguments.json else as_text(report))
    return 1 if report["failed"] else 0
