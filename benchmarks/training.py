"""What a trainer pays: the pause of a weight update, the memory that sleep frees, and a training step.

python benchmarks/training.py [--model NAME] [--sections updates step] [--rounds N]

The targets are a pause of at most twice the checkpoint's reading and a tenth of a restart, and a step of at
most 1.25 times transformers' own.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from seriatim.cluster.cli.bench.workload import Workload
from seriatim.cluster.trainer import Model
from seriatim.workers.config.source import ModelSource
from serving import SMOLLM2, WARM_UP, measure, pause_during, ratio, server, wait_until_quiet

_FLAGS = ["--weight-transfer-config", "{}", "--enable-sleep-mode", "--max-model-len", "2048"]
_FILLING = Workload(clients=8, input_tokens=1024, output_tokens=1, requests=8)  # Untouched pages are free.
_BATCHES = {"8 × 128 tokens": (8, 128), "2 × 1,024 tokens": (2, 1024)}


def _row(case: str, ours: list[float], others: list[float]) -> None:
    cells = [f"{statistics.median(each):.2f}" for each in (ours, others)]
    print(f"| {case} | {' | '.join(cells)} | {ratio(ours, others)} |", flush=True)


def _changed_copy(model: str, folder: Path, factor: float) -> None:
    for file in ModelSource(model).pinned().weight_files():
        tensors = {name: each * factor for name, each in load_file(file).items()}
        save_file(tensors, folder / file.name)


def _reading_s(folder: Path) -> float:
    """From the page cache, where a trainer has just left the files."""
    started = time.perf_counter()
    for file in folder.iterdir():
        file.read_bytes()
    return time.perf_counter() - started


def _worker_mib(process: psutil.Process) -> float:
    for member in process.children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(member.cmdline()).startswith("ray::Worker"):
                return member.memory_full_info().uss / 2**20
    raise RuntimeError("the server has no worker")


def _sleep(client: httpx.Client, url: str, process: psutil.Process) -> None:
    measure(url, _FILLING)
    held = [_worker_mib(process)]
    for level in (1, 2):
        client.post("/sleep", params={"level": level}).raise_for_status()
        held.append(_worker_mib(process))
    started = time.perf_counter()
    client.post("/wake_up").raise_for_status()
    print("A worker's own memory awake, and at levels 1 and 2:", ", ".join(f"{mib:.0f} MiB" for mib in held))
    print(f"Waking took {time.perf_counter() - started:.2f} s.\n")


def updates(model: str, rounds: int) -> None:
    with server(model, _FLAGS):  # So that the timed start has nothing to download or compile.
        pass
    started = time.perf_counter()
    with (
        server(model, _FLAGS) as (url, process),
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
        tempfile.TemporaryDirectory() as name,
    ):
        restart_s = time.perf_counter() - started
        measure(url, WARM_UP)
        wait_until_quiet(process)
        _sleep(client, url, process)
        body = {"method": "reload_weights", "kwargs": {"weights_path": name}}
        found = []
        for number in range(1, rounds + 1):
            _changed_copy(model, Path(name), 1 + number / 64)
            os.sync()
            reading_s = _reading_s(Path(name))
            pause = asyncio.run(
                pause_during(url, lambda: client.post("/collective_rpc", json=body).raise_for_status())
            )
            found.append((pause.longest_s, pause.call_s, reading_s))
    pauses, calls, readings = map(list, zip(*found, strict=True))
    print("| Case | Seconds | Against | Ratio (range) |\n|---|---|---|---|")
    _row("A stream's longest pause in an update, against reading the checkpoint", pauses, readings)
    _row("The same, against a restart", pauses, [restart_s] * rounds)
    _row("The whole call, against a restart", calls, [restart_s] * rounds)


def _stepper(module: torch.nn.Module, loss: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., float]:
    optimiser = torch.optim.AdamW(module.parameters(), lr=1e-6, fused=True)

    def step(ids: torch.Tensor) -> float:
        started = time.perf_counter()
        optimiser.zero_grad()
        loss(ids).backward()
        optimiser.step()
        return time.perf_counter() - started

    return step


def step(model: str, rounds: int) -> None:
    """Both sides have float32 parameters and AdamW."""
    ours = Model.from_pretrained(model)
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    sides = [
        _stepper(ours, lambda ids: -ours(ids).mean()),
        _stepper(theirs, lambda ids: theirs(ids, labels=ids, use_cache=False).loss),
    ]
    print("| A training step | Seconds | transformers | Ratio (range) |\n|---|---|---|---|")
    for case, shape in _BATCHES.items():
        batches = torch.randint(1000, 30000, (1 + rounds, *shape))
        _, *times = ([side(ids) for side in sides] for ids in batches)
        _row(case, *map(list, zip(*times, strict=True)))


def main() -> None:
    sections = {"updates": updates, "step": step}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.sections:
        sections[name](arguments.model, arguments.rounds)
        print()


if __name__ == "__main__":
    main()
