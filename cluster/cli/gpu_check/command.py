"""The command's flags, its run of the sections, and its summary. Only the sections import torch."""

import argparse
import os
import signal
import sys
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from seriatim.cluster.cli.gpu_check.formats import DENSE_MODELS
from seriatim.cluster.cli.gpu_check.report import Cell, Report
from seriatim.cluster.cli.gpu_check.sections import EXTRA_SECTIONS, MACHINE, SECTIONS, run_apart

_MODELS = (
    "qwen3-8b",
    "gpt-oss-20b",
    "qwen2.5-7b-gptq",
    *DENSE_MODELS,
    "qwen3-30b-a3b-fp8-block",
    "qwen3.5-9b",
    "deepseek-v3-6-layers",
    "gemma-4-31b-12-layers",
    "toy",
    "toy-experts",
)
_BASELINES = {"torch": "torch_baseline", "vLLM": "vllm_baseline"}


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) <= 1000:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1000")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=_MODELS, default=_MODELS[0], help="Whose shapes to use.")
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=SECTIONS | EXTRA_SECTIONS,
        default=list(SECTIONS),
        metavar="SECTION",
        help=f"By default {', '.join(SECTIONS)}. There are also {' and '.join(EXTRA_SECTIONS)}.",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("gpu-check.jsonl"),
        help="The file to which each result is appended as it comes. By default %(default)s.",
    )
    parser.add_argument(
        "--time-factor", type=_positive, default=1, help="Multiplies each section's time limit."
    )
    offline = parser.add_argument_group("with no GPU")
    offline.add_argument("--compile-only", action="store_true", help="Build every kernel, and run none.")
    offline.add_argument("--ptx-dir", type=Path, help="Where to write each kernel's PTX.")
    offline.add_argument("--targets", nargs="+", type=int, choices=[80, 86, 89, 90, 100, 120])
    offline.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16", "float32"])


def run(arguments: argparse.Namespace) -> int:
    if not arguments.compile_only and (arguments.ptx_dir or arguments.targets or arguments.dtypes):
        print("--ptx-dir, --targets and --dtypes go with --compile-only", file=sys.stderr)
        return 2
    name = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {os.getpid()}"
    report = Report(arguments.out, name, "summary")
    try:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.open("a").close()
    except OSError as error:
        print(f"cannot write the results: {error}. --out chooses another file", file=sys.stderr)
        return 2
    print(f"# Seriatim's GPU check, at the shapes of {arguments.model}", flush=True)
    if arguments.compile_only:
        return _compile_only(arguments, replace(report, section="compile_only"))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # The section then ends too.
    try:
        return _run_sections(arguments, report)
    except KeyboardInterrupt:
        return 130


def _compile_only(arguments: argparse.Namespace, report: Report) -> int:
    from seriatim.cluster.cli.gpu_check import compile_only
    from seriatim.cluster.cli.gpu_check.models import MODELS

    targets = arguments.targets or [80, 86, 89, 90, 100]
    dtypes = arguments.dtypes or ["bfloat16", "float16"]
    compile_only.run(MODELS[arguments.model], report, targets, dtypes, arguments.ptx_dir)
    return int(report.has_failed)


def _run_sections(arguments: argparse.Namespace, report: Report) -> int:
    limit_s = MACHINE.seconds * max(1, arguments.time_factor)
    if not run_apart(MACHINE, arguments.model, replace(report, section="machine"), limit_s):
        print("\n--compile-only needs no GPU.")
        return 1
    facts = {row["fact"]: row["value"] for row in report.rows_of("machine")}
    gpus = min(4, int(facts["GPUs"].split()[0]))
    verdicts = []
    deadline = time.monotonic()
    for name in arguments.sections:
        print(f"\n## {name}", flush=True)
        section = (SECTIONS | EXTRA_SECTIONS)[name]
        started = time.monotonic()
        allowed = section.seconds * arguments.time_factor * (gpus if section.starts_ranks else 1)
        deadline = max(deadline, started) + allowed
        passed = run_apart(
            section, arguments.model, Report(report.path, report.run, name), deadline - started
        )
        verdicts.append((name, passed, round(time.monotonic() - started)))

    print("\n## Summary", flush=True)
    _compare(report)
    for name, passed, seconds in verdicts:
        report.row(section=name, result="passed" if passed else "FAILED", seconds=seconds)
    print(f"\nThe same results are in {arguments.out}.")
    return int(not all(passed for _, passed, _ in verdicts))


def _compare(report: Report) -> None:
    """Each workload's time beside the baselines' from this run."""

    def times(section: str) -> dict[str, float]:
        rows = report.rows_of(section)
        return {row["workload"]: row["ms"] for row in rows if row.get("mode", "graphs") == "graphs"}

    baselines = {name: theirs for name, section in _BASELINES.items() if (theirs := times(section))}
    for workload, ours in times("step_time").items():
        cells: dict[str, Cell] = {"workload": workload, "ms": ours}
        for name, theirs in baselines.items():
            cells[f"{name}_ms"] = theirs.get(workload)
            cells[f"speed_over_{name}"] = theirs[workload] / ours if workload in theirs else None
        report.row(**cells)
