"""One stream's decoding speed on the CPU in GPTQ Int4, against bfloat16 at the same shapes.

python benchmarks/four_bit.py [--models NAME ...] [--rounds N]
"""

import argparse
import dataclasses
import os
import statistics
import time

import torch

from seriatim.cluster.cli.gpu_check.models import MODELS, worker_config
from seriatim.cluster.cli.gpu_check.seeded_weights import SeededWeights
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.model_runner import ModelRunner

_SEVEN = MODELS["qwen2.5-7b-gptq"]
_SMALLER = dataclasses.replace(_SEVEN, vocab_size=151936, num_kv_heads=2, tied_embeddings=True)
SHAPES = {
    "Qwen2.5-1.5B": dataclasses.replace(_SMALLER, hidden_size=1536, intermediate_size=8960, num_heads=12),
    "Qwen2.5-3B": dataclasses.replace(
        _SMALLER,
        hidden_size=2048,
        intermediate_size=11008,
        num_heads=16,
        num_layers=36,
        caches=_SEVEN.caches[:1] * 36,
    ),
    "Qwen2.5-7B": _SEVEN,
}
_PROMPT_TOKENS = 16
_TIMED_TOKENS = 24


def _engine(spec: ModelSpec, kernels: CpuKernels) -> LocalEngine:
    config = worker_config(spec, max_model_len=64, max_num_seqs=1, device="cpu", cuda_graphs=False)
    runner = ModelRunner(config, Host(kernels), SingleRank(), SeededWeights(config, kernels.device))
    runner.allocate_cache(config.min_cache_blocks)
    return LocalEngine(runner, depth=1)


def _tokens_per_second(engine: LocalEngine) -> float:
    params = SamplingParams(1 + _TIMED_TOKENS, temperature=0.7)
    engine.add(EngineRequest("timed", (Choice(tuple(range(_PROMPT_TOKENS)), params),)))
    engine.step()
    started = time.perf_counter()
    steps = list(iter(engine.step, None))
    if len(steps) != _TIMED_TOKENS:
        raise RuntimeError("the stream ended early, so the time is void")
    return _TIMED_TOKENS / (time.perf_counter() - started)


def _row(spec: ModelSpec, kernels: CpuKernels, rounds: int) -> str:
    engines = [_engine(each, kernels) for each in (spec, dataclasses.replace(spec, quantization=None))]
    _, *rates = ([_tokens_per_second(engine) for engine in engines] for _ in range(1 + rounds))
    int4, bfloat16 = map(statistics.median, zip(*rates, strict=True))
    ratios = [a / b for a, b in rates]
    ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{int4:.1f} | {bfloat16:.1f} | {ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    kernels = CpuKernels(len(os.sched_getaffinity(0)))
    torch.set_num_threads(kernels.threads)
    print("| Shape | Int4, tokens/s | bfloat16, tokens/s | Ratio (range) |\n|---|---|---|---|")
    for name in arguments.models:
        print(f"| {name} | {_row(SHAPES[name], kernels, arguments.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
