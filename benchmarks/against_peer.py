"""Seriatim against another OpenAI-compatible server on this machine, in alternating rounds of one run.

python benchmarks/against_peer.py URL [URL ...] [--chart FILE] [-- FLAGS FOR THE SERVER]

Give one URL for each setting of the peer that is worth trying. Every workload counts its fastest.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import psutil

from seriatim.cluster.cli.bench.workload import WORKLOADS, Workload
from seriatim.cluster.cli.remote import positive
from seriatim.cluster.cli.target import TargetError
from serving import SMOLLM2, WARM_UP, Report, latency_ms, measure, paused, ratio, server, wait_until_quiet

CASES = WORKLOADS | {"batch-8": replace(WORKLOADS["batch"], clients=8, requests=8)}
# For a model that is ten times the size.
CASES |= {
    "short-batch": Workload(32, 32, 16, 32),
    "short-prefill": Workload(1, 1024, 1, 1),
    "short-single": Workload(1, 16, 48, 1),
}
CURVE_CLIENTS = (1, 2, 4, 8, 16, 32)
Curve = list[tuple[int, Report]]


def speeds(reports: Sequence[Report]) -> list[float]:
    return [report["total_tokens_per_s"] for report in reports]


def compare(
    url: str, process: psutil.Process, peers: Sequence[str], workload: Workload, rounds: int
) -> tuple[list[Report], list[Report], str]:
    """Our reports, and the reports and the URL of the fastest peer."""
    ours = []
    theirs = {peer: list[Report]() for peer in peers}
    for _ in range(rounds):
        prompts = workload.prompts(None)
        ours.append(measure(url, workload, prompts))
        with paused(process):
            for peer in peers:
                theirs[peer].append(measure(peer, workload, prompts))
    best = max(peers, key=lambda peer: statistics.median(speeds(theirs[peer])))
    return ours, theirs[best], best


def row(name: str, ours: list[Report], theirs: list[Report], peer: str) -> str:
    cells = [f"{statistics.median(speeds(side)):,.0f}" for side in (ours, theirs)]
    cells.append(ratio(speeds(ours), speeds(theirs)))
    for key in ("first_token_ms", "per_token_ms"):
        cells.append(" / ".join(filter(None, (latency_ms(side, key) for side in (ours, theirs)))))
    return f"| `{name}` | {' | '.join(cells)} | {peer} |"


def draw(curves: dict[str, Curve], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        points = [(report["request_ms"]["p50"] / 1000, report["total_tokens_per_s"]) for _, report in curve]
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
        for (clients, _), point in zip(curve, points, strict=True):
            axes.annotate(str(clients), point, xytext=(4, -12), textcoords="offset points", fontsize=8)
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set(xlabel="Seconds for the median request", ylabel="Tokens a second, prompt plus output")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    for text in axes.legend(loc="lower right").get_texts():
        text.set_parse_math(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "seriatim"}):
        figure.savefig(path)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", nargs="+", metavar="URL", help="A running peer that serves the same model.")
    parser.add_argument("--peer-name", default="peer")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--workloads", nargs="*", choices=CASES, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--chart", type=Path, help="An .svg or .png file, for throughput against latency.")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:split], argparse.Namespace(flags=words[split + 1 :]))
    if chart := arguments.chart:
        if chart.suffix not in (".svg", ".png") or not chart.parent.is_dir():
            parser.error("--chart takes an .svg or .png file, in a folder that exists")
        if not find_spec("matplotlib"):
            parser.error("--chart needs matplotlib: pip install '.[bench]'")
    return arguments


def main() -> None:
    arguments = read_arguments()
    peers = arguments.peers
    peer_name = arguments.peer_name
    for peer in peers:
        measure(peer, WARM_UP)
    with server(arguments.model, arguments.flags) as (url, process):
        measure(url, WARM_UP)
        wait_until_quiet(process)
        print(
            f"| Workload | Seriatim | {peer_name} | Ratio (range) | First token, ms | Later token, ms | At |"
        )
        print("|---" * 7 + "|")
        for name in arguments.workloads:
            print(row(name, *compare(url, process, peers, CASES[name], arguments.rounds)), flush=True)
        if arguments.chart:
            curves: dict[str, Curve] = {"Seriatim": [], peer_name: []}
            for clients in CURVE_CLIENTS:
                workload = replace(CASES["batch"], clients=clients, requests=max(2, clients))
                sides = compare(url, process, peers, workload, 1)[:2]
                for curve, (report,) in zip(curves.values(), sides, strict=True):
                    curve.append((clients, report))
            shape = "{0.input_tokens} tokens in, {0.output_tokens} out".format(CASES["batch"])
            draw(curves, f"{Path(arguments.model).name}: {shape}, by number of clients", arguments.chart)


if __name__ == "__main__":
    try:
        main()
    except TargetError as error:
        sys.exit(str(error))
