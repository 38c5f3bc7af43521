"""Runs examples/grpo.py three times, and fails unless the first two have no gap and end on the same weights.

python benchmarks/grpo.py [--steps N] [--chart FILE]

The second run serves at degree 2, and one of its workers is killed half way. The third has transformers as
its trainer. --chart needs the `bench` extra.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

EXAMPLE = Path(__file__).parents[1] / "examples" / "grpo.py"
Steps = list[dict[str, float]]
_INTO_A_ROLLOUT_S = 0.5


def _kill_a_worker(pid: int) -> None:
    for member in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(member.cmdline()).startswith("ray::Worker"):
                member.kill()
                return
    sys.exit("there was no worker to kill")


def _run(name: str, flags: list[str], kills_after: int | None = None) -> tuple[Steps, str]:
    """Its steps, and a digest of the weights that it saved."""
    steps: Steps = []
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, EXAMPLE, *flags, "--out", out]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in (each for each in process.stdout or () if each.startswith('{"step"')):
                steps.append(json.loads(line))
                if len(steps) == kills_after:
                    time.sleep(_INTO_A_ROLLOUT_S)
                    _kill_a_worker(process.pid)
        if process.returncode:
            sys.exit(f"the example failed, in the run {name!r}")
        files = sorted(Path(out).glob("*.safetensors"))
        digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12] if files else ""
    cells = [name, f"{time.monotonic() - started:.0f}", *(f"{steps[at]['reward']:.2f}" for at in (0, -1))]
    print("|", " | ".join([*cells, f"{max(step['gap'] for step in steps):.2g}", digest]), "|", flush=True)
    return steps, digest


def _draw(runs: dict[str, Steps], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    titles = {"reward": "Mean reward", "gap": "Largest logprob gap to the server"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for name, steps in runs.items():
            axes.plot(range(1, len(steps) + 1), [step[key] for step in steps], marker=".", label=name)
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="Step")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(title="Trainer", loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "seriatim"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--chart", type=Path, help="An .svg or .png file.")
    arguments = parser.parse_args()
    flags = ["--steps", str(arguments.steps)]
    print("| Run | Seconds | First reward | Last reward | Largest gap | Weights |\n" + "|---" * 6 + "|")
    plain = _run("One rank", flags)
    harmed = _run("Two ranks, one killed", [*flags, "--tensor-parallel-size", "2"], arguments.steps // 2)
    usual = _run("transformers as the trainer", [*flags, "--trainer", "transformers"])
    if arguments.chart:
        _draw({"seriatim.train": plain[0], "transformers": usual[0]}, arguments.chart)
    if plain != harmed or any(step["gap"] for step in plain[0]):
        sys.exit("the first two runs differ, or have a gap")


if __name__ == "__main__":
    main()
