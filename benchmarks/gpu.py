"""Checks and times the GPU path, on seeded random weights at real shapes. It needs no install and no Ray.

python benchmarks/gpu.py [--model NAME] [--sections NAME ...]
python benchmarks/gpu.py --compile-only [--model NAME] [--ptx-dir DIR]
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType

# The checkout's folders become seriatim.cluster and so on, as they would once installed.
sys.modules["seriatim"] = ModuleType("seriatim")
sys.modules["seriatim"].__path__ = [str(Path(__file__).resolve().parents[1])]

# Each section's module, and its seconds. What one leaves passes to the next, and all stay under 8 minutes.
SECTIONS = {
    "agreement": 150,
    "same_bytes": 130,
    "nccl_graph": 20,
    "kernel_speed": 60,
    "expert_speed": 45,
    "step_time": 70,
}
EXTRA_SECTIONS = {"tile_sweep": 540, "expert_sweep": 540}
MODELS = ["qwen3-8b", "gpt-oss-20b", "qwen2.5-7b-gptq", "toy", "toy-experts"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS | EXTRA_SECTIONS, default=list(SECTIONS))
    parser.add_argument("--model", choices=MODELS, default=MODELS[0], help="Whose shapes to use.")
    parser.add_argument("--patience", type=float, default=1, help="Multiplies each section's time limit.")
    offline = parser.add_argument_group("with no GPU")
    offline.add_argument("--compile-only", action="store_true", help="Build every kernel, and run none.")
    offline.add_argument("--ptx-dir", type=Path, help="Where to write each kernel's PTX.")
    offline.add_argument("--targets", nargs="+", type=int, choices=[80, 86, 89, 90, 100, 120])
    offline.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--section", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.compile_only and (arguments.ptx_dir or arguments.targets or arguments.dtypes):
        parser.error("--ptx-dir, --targets and --dtypes go with --compile-only")
    return arguments


def run_apart(section: str, model: str, limit_s: float) -> str:
    """In a process of its own, because a CUDA error spoils a process for good, and a kernel can hang."""
    command = [sys.executable, "-u", __file__, "--section", section, "--model", model]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return "passed" if process.wait(limit_s) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            return "FAILED: out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # With any ranks that it started.


def main() -> int:
    arguments = parse()
    from gpu_sections import shapes

    spec = shapes.MODELS[arguments.model]
    if arguments.compile_only:
        from gpu_sections import compile_only

        targets, dtypes = (
            arguments.targets or [80, 86, 89, 90, 100],
            arguments.dtypes or ["bfloat16", "float16"],
        )
        return 0 if compile_only.run(spec, targets, dtypes, arguments.ptx_dir) else 1
    if arguments.section:
        return 0 if importlib.import_module(f"gpu_sections.{arguments.section}").run(spec) else 1

    if problem := shapes.describe_machine():
        print(f"{problem}\n--compile-only needs no GPU.", file=sys.stderr)
        return 1
    verdicts, deadline = {}, time.monotonic()
    for section in arguments.sections:
        print(f"\n## {section}\n", flush=True)
        deadline += (SECTIONS | EXTRA_SECTIONS)[section] * arguments.patience
        started = time.monotonic()
        verdict = run_apart(section, arguments.model, deadline - started)
        verdicts[section] = f"{verdict} ({time.monotonic() - started:.0f} s)"
    print("\n## Summary\n", *(f"{section}: {verdict}" for section, verdict in verdicts.items()), sep="\n")
    return int(any("FAILED" in verdict for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
