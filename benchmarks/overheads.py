"""What a server costs beside its arithmetic: streaming, scheduling, starting, memory and growth.

python benchmarks/overheads.py [--sections streaming ...] [--rounds N]
"""

import argparse
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import psutil

from seriatim.cluster.cli.bench.workload import WORKLOADS, Workload
from seriatim.cluster.cli.remote import positive
from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.scheduler.scheduler import Scheduler
from seriatim.cluster.protocol.chunk import Chunks
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, SequenceOutput, TokenRecord
from serving import SMOLLM2, WARM_UP, measure, processor_s, ratio, server, wait_until_quiet

Rows = Iterator[tuple[str, str]]
_STREAMS = 256
_VOCAB = 1024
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
    seconds = []
    for _ in range(rounds + 1):  # The first may download and compile.
        started = time.perf_counter()
        with server(SMOLLM2, []) as (url, _):
            measure(url, WARM_UP)
            seconds.append(time.perf_counter() - started)
    yield "Seconds from a warm start to the first answer", spread(seconds[1:], 1)


def memory(rounds: int) -> Rows:
    interpreter = int(subprocess.check_output([sys.executable, "-c", _INTERPRETER]))
    cache = 256 << 20
    weights = sum(
        path.stat().st_size for path in open_checkpoint(Settings(model=SMOLLM2)).config.source.weight_files()
    )
    with server(SMOLLM2, ["--kv-cache-memory-bytes", str(cache)]) as (url, process):
        measure(url, replace(WORKLOADS["batch"], requests=64))  # More than the cache holds.
        (worker,) = (each for each in process.children(recursive=True) if "ray::Worker" in each.name())
        held = worker.memory_info().rss - interpreter - cache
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
    each.__name__: each for each in (streaming, scheduling, starting, memory, growth)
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
