"""What a server costs beside its arithmetic: streaming, scheduling, starting, memory and growth.

python benchmarks/overheads.py [--sections streaming ...] [--rounds N]
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import psutil
import torch

from seriatim.cluster.cli.bench.workload import WORKLOADS, Workload
from seriatim.cluster.cli.remote import positive
from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.scheduler.scheduler import Scheduler
from seriatim.cluster.protocol.chunk import Chunks
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.kernels.cpu.arena import Arena
from seriatim.kernels.cpu.jit import Array, kernel, prange
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, SequenceOutput, TokenRecord
from serving import SMOLLM2, WARM_UP, measure, processor_s, ratio, server, wait_until_quiet

Rows = Iterator[tuple[str, str]]
_STREAMS = 256
_VOCAB = 1024
_LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_SETTLING_S = 5  # For what a server loads once it is idle.
_PROBE_BYTES = 1 << 30
_COMPRESSED_SHARE = 196 / 256  # A unit and its header. Escapes add a little.
_GAP_AND_MEAN = (("between_tokens_ms", "p95"), ("per_token_ms", "mean"))
# What a worker has imported, and its kernels, before it has any weights.
_INTERPRETER = """
import psutil, ray, torch, seriatim.workers.startup.base, seriatim.workers.grammar.engines
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.warm_up import warm_up
warm_up(CpuKernels(), torch.bfloat16)
print(psutil.Process().memory_info().rss)
"""


def spread(values: list[float], digits: int = 0) -> str:
    low, middle, high = (f"{each(values):,.{digits}f}" for each in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def streaming(rounds: int) -> Rows:
    """The model is one layer, 16 wide, so nearly all the time goes to the path that its tokens take."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(LlamaConfig(vocab_size=_VOCAB, **sizes)).save_pretrained(folder)
        with server(folder, ["--tokenizer", SMOLLM2, "--threads-per-worker", "1"]) as (url, process):
            wait_until_quiet(process)

            def speed(clients: int) -> float:
                load = Workload(clients, 8, 512, clients)
                return float(measure(url, load, load.prompts(None, range(_VOCAB)))["output_tokens_per_s"])

            speed(_STREAMS)
            yield (
                f"Tokens/s to {_STREAMS} clients, with next to no model",
                spread([speed(_STREAMS) for _ in range(rounds)]),
            )


def _step_ms(sequences: int, passes: int) -> float:
    """Planning, committing, and pickling the plan, its result and the chunks as the engine does."""
    config = replace(open_checkpoint(Settings(model=SMOLLM2)).config, max_num_seqs=sequences)
    scheduler = Scheduler(config, 32 * sequences, "fingerprint")
    spent = 0.0
    steps = 0
    for index in range(sequences):
        scheduler.add(EngineRequest(f"cmpl-{index:032}", (Choice((index,), SamplingParams(257)),)))
    while True:
        started = time.perf_counter()
        if not (plan := scheduler.schedule(passes)):
            return 1000 * spent / steps
        pickle.dumps(plan)
        spent += time.perf_counter() - started
        rows = []
        for row in plan.rows:
            end = scheduler.running[row.sequence].num_planned
            records = tuple(TokenRecord(1000 + row.seq_index + i) for i in range(row.num_passes))
            rows.append(SequenceOutput(row.sequence, row.epoch, end, records))
        result = pickle.dumps(ModelRunnerOutput(plan.number, tuple(rows)))
        started = time.perf_counter()
        pickle.dumps(Chunks(scheduler.update_from_output(pickle.loads(result)).chunks))
        spent += time.perf_counter() - started
        steps += max(row.num_passes for row in plan.rows)


def scheduling(rounds: int) -> Rows:
    for passes in (Settings(model=SMOLLM2).max_decode_steps, 1):
        times = [_step_ms(_STREAMS, passes) for _ in range(rounds)]
        yield f"The engine's own ms a step at {_STREAMS} sequences, {passes} to a plan", spread(times, 2)


def starting(rounds: int) -> Rows:
    starts = []
    pauses = []
    for _ in range(rounds + 1):  # The first may download and compile.
        started = time.perf_counter()
        with server(SMOLLM2, []) as (url, process):
            measure(url, WARM_UP)
            starts.append(time.perf_counter() - started)
            if len(starts) == rounds + 1:
                pauses = [_replacement_s(url, process) for _ in range(rounds)]
    yield "Seconds from a warm start to the first answer", spread(starts[1:], 1)
    yield "Seconds from the death of the only engine's worker to the next answer", spread(pauses, 1)


def _worker_of(process: psutil.Process) -> psutil.Process:
    (worker,) = (each for each in process.children(recursive=True) if "ray::Worker" in each.name())
    return worker


def _replacement_s(url: str, process: psutil.Process) -> float:
    time.sleep(_SETTLING_S)
    _worker_of(process).kill()
    return float(measure(url, WARM_UP)["seconds"])


def smoothness(rounds: int) -> Rows:
    with server(SMOLLM2, []) as (url, process):
        time.sleep(_SETTLING_S)
        wait_until_quiet(process)
        before = processor_s(process)
        time.sleep(_SETTLING_S)
        yield (
            "Share of a core that an idle server takes",
            f"{(processor_s(process) - before) / _SETTLING_S:.0%}",
        )
        reports = [measure(url, Workload(1, 16, 128, 1)) for _ in range(rounds)]
        gaps = ([each[name][key] for each in reports] for name, key in _GAP_AND_MEAN)
        yield "A lone stream's 95th percentile gap, against its mean time per token", ratio(*gaps)


@kernel
def _read_all(streams: Array, totals: Array) -> None:
    """[threads, streams, words]. Each thread reads one word of every cache line, from all its streams in
    turn.
    """
    for thread in prange(len(streams)):
        total = 0
        for word in range(0, streams.shape[2], 8):
            for stream in range(streams.shape[1]):
                total += streams[thread, stream, word]
        totals[thread] = total


def bandwidth(rounds: int) -> Rows:
    """The machine's is that of its best pattern of reads, on every core and in huge pages."""
    cores = len(os.sched_getaffinity(0))
    words = Arena().empty(_PROBE_BYTES // 8, dtype=torch.int64).random_().numpy()

    def machine() -> float:
        seconds = []
        for count in 2 * [1, 3, 5, 7, 11]:
            streams = words[: len(words) - len(words) % (8 * cores * count)].reshape(cores, count, -1)
            started = time.perf_counter()
            _read_all(streams, np.zeros(cores, np.int64))
            seconds.append(time.perf_counter() - started)
        return _PROBE_BYTES / min(seconds)

    files = open_checkpoint(Settings(model=_LARGER)).config.source.weight_files()
    weights = sum(path.stat().st_size for path in files)
    with server(_LARGER, []) as (url, process):
        time.sleep(_SETTLING_S)
        wait_until_quiet(process)
        limits = []
        rates = []
        for _ in range(rounds):
            limits.append(machine())
            rates.append(1000 * weights / measure(url, Workload(1, 16, 32, 1))["per_token_ms"]["mean"])
    yield "The machine's memory bandwidth, GB/s", spread([each / 1e9 for each in limits], 1)
    yield "SmolLM2-1.7B's checkpoint bytes a second for one stream, against that", ratio(rates, limits)
    read = [_COMPRESSED_SHARE * each for each in rates]
    yield "The bytes that it really reads, against that", ratio(read, limits)


def memory(rounds: int) -> Rows:
    interpreter = int(subprocess.check_output([sys.executable, "-c", _INTERPRETER]))
    cache = 256 << 20
    weights = sum(
        path.stat().st_size for path in open_checkpoint(Settings(model=SMOLLM2)).config.source.weight_files()
    )
    with server(SMOLLM2, ["--kv-cache-memory-bytes", str(cache)]) as (url, process):
        measure(url, replace(WORKLOADS["batch"], requests=64))  # More than the cache holds.
        held = _worker_of(process).memory_info().rss - interpreter - cache
    yield "A worker's memory beside its cache and interpreter, against its weights", f"{held / weights:.2f}×"


def growth(rounds: int) -> Rows:
    with server(SMOLLM2, []) as (url, process):
        wait_until_quiet(process)
        cold = []
        warm = []
        load = Workload(1, 1024, 1, 1)
        for _ in range(rounds):
            prompts = load.prompts(None)
            cold.append(measure(url, load, prompts)["seconds"])
            warm.append(measure(url, load, prompts, cached=True)["seconds"])
        yield "First token of 1,024 new tokens, against the same again", ratio(cold, warm)
        pairs = {
            "200 clients against 20": (Workload(200, 16, 16, 200), Workload(20, 16, 16, 20)),
            "5,120 tokens of context against 512": (Workload(1, 5120, 1, 1), Workload(1, 512, 1, 1)),
        }
        for name, (large, small) in pairs.items():
            costs = [(_cost(url, process, large), _cost(url, process, small)) for _ in range(rounds)]
            work = _arithmetic(large) / _arithmetic(small)
            yield (
                f"Processor time for {name}, which is {work:.1f}× the arithmetic",
                ratio(*zip(*costs, strict=True)),
            )


def _cost(url: str, process: psutil.Process, load: Workload) -> float:
    before = processor_s(process)
    measure(url, load)
    return processor_s(process) - before


def _arithmetic(load: Workload) -> int:
    """Multiply-adds."""
    spec = open_checkpoint(Settings(model=SMOLLM2)).config.spec
    tokens = load.input_tokens + load.output_tokens - 1
    queries = spec.num_heads * spec.head_dim
    linear = spec.hidden_size * (
        2 * queries + 2 * spec.num_kv_heads * spec.head_dim + 3 * spec.intermediate_size
    )
    layers = spec.num_layers * tokens * (linear + queries * (tokens + 1))
    return load.requests * (layers + load.output_tokens * spec.vocab_size * spec.hidden_size)


SECTIONS: dict[str, Callable[[int], Rows]] = {
    each.__name__: each for each in (streaming, scheduling, starting, smoothness, bandwidth, memory, growth)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--rounds", type=positive, default=3)
    arguments = parser.parse_args()
    print("| Case | Median (range) |\n|---|---|")
    for name in arguments.sections:
        for case, figure in SECTIONS[name](arguments.rounds):
            print(f"| {case} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
