"""The table of sections, and how each is run in a process of its own.

A CUDA error spoils a process for good, and a kernel can hang. Apart, neither loses the later sections.
"""

import faulthandler
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

from seriatim.cluster.cli.gpu_check.report import Report

_STACK_DUMP_S = 1  # How long before its end a section that is out of time says where it is.


class Section(NamedTuple):
    """A function in this package that takes a model's spec and a `Report`, and the seconds that it gets."""

    function: str
    seconds: int
    starts_ranks: bool = False  # It then gets that long for each GPU, up to four.


MACHINE = Section("machine.run", 60)
# The headline comes first. What one leaves passes to the next, and all but the last fit in ten minutes.
SECTIONS = {
    "step_time": Section("step_time.run", 215),
    "torch_baseline": Section("torch_baseline.run", 25),
    "profile": Section("profile.run", 30),
    "agreement": Section("agreement.run", 80),
    "races": Section("races.run", 25),
    "same_bytes": Section("same_bytes.run", 90, starts_ranks=True),
    "nccl_graph": Section("gathers.run", 20, starts_ranks=True),
    "kernel_speed": Section("kernel_speed.run", 40),
    "expert_speed": Section("expert_speed.run", 30),
    "layer_speed": Section("layer_speed.run", 20),
    "vllm_baseline": Section("vllm_baseline.run", 420),
}
EXTRA_SECTIONS = {
    "tile_sweep": Section("sweeps.of_the_model", 540),
    "expert_sweep": Section("sweeps.of_experts", 540),
}


def _in_child(section: Section, model: str, report: Report, stacks: Path, limit_s: float) -> None:
    os.setsid()  # So that any ranks that it starts can be ended with it.
    with stacks.open("w") as file:
        faulthandler.enable(file)
        faulthandler.dump_traceback_later(max(limit_s - _STACK_DUMP_S, limit_s / 2), file=file)
        with report.attempt("the section could not go on"):
            from seriatim.cluster.cli.gpu_check.models import MODELS

            module, function = section.function.split(".")
            getattr(importlib.import_module(f"{__package__}.{module}"), function)(MODELS[model], report)
        sys.stdout.flush()
        os._exit(int(report.has_failed))  # A spoiled GPU can hang a clean exit.


def run_apart(section: Section, model: str, report: Report, limit_s: float) -> bool:
    """Returns whether it passed."""
    with tempfile.NamedTemporaryFile() as file:
        stacks = Path(file.name)
        process = multiprocessing.get_context("spawn").Process(
            target=_in_child, args=(section, model, report, stacks, limit_s)
        )
        process.start()
        try:
            process.join(limit_s)
            status = process.exitcode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(cast(int, process.pid), signal.SIGKILL)
            process.kill()
            process.join()
        if status is None:
            report.fail(f"out of time after {limit_s:.0f} s; --time-factor gives it more", stacks.read_text())
        elif status < 0:
            report.fail(f"its process died of {signal.Signals(-status).name}", stacks.read_text())
    return status == 0
