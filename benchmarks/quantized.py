"""One stream's decoding speed on the CPU in each weight format, against bfloat16 at the same shapes.

python benchmarks/quantized.py [--models NAME ...] [--formats NAME ...] [--rounds N] [--threads N]

Weights are seeded. The output layer stays in bfloat16, as publishers leave it.
"""

import argparse
import dataclasses
import os
import statistics
import time

import torch

from seriatim.cluster.cli.gpu_check.formats import FORMATS
from seriatim.cluster.cli.gpu_check.models import MODELS, worker_config
from seriatim.cluster.cli.gpu_check.seeded_weights import SeededWeights
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.loader.quantization.registry import read_quantization
from seriatim.workers.models.read_spec import read_spec
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.model_runner import ModelRunner

_SEVEN = dataclasses.replace(MODELS["qwen2.5-7b-gptq"], quantization=None)
_SMALLER = dataclasses.replace(_SEVEN, vocab_size=151936, num_kv_heads=2, tied_embeddings=True)
SHAPES = {
    "SmolLM2-1.7B": read_spec(
        {
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": 49152,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 24,
            "num_attention_heads": 32,
            "tie_word_embeddings": True,
        }
    ),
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
_DENSE_FORMATS = [name for name in FORMATS if name != "mxfp4"]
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


def _row(quantized: LocalEngine, twin: LocalEngine, rounds: int) -> str:
    """The two take turns, and the first round only warms them up."""
    _, *rates = ([_tokens_per_second(engine) for engine in (quantized, twin)] for _ in range(1 + rounds))
    ours, bfloat16 = map(statistics.median, zip(*rates, strict=True))
    ratios = [a / b for a, b in rates]
    ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{ours:.1f} | {bfloat16:.1f} | {ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["SmolLM2-1.7B"])
    parser.add_argument("--formats", nargs="+", choices=_DENSE_FORMATS, default=_DENSE_FORMATS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    kernels = CpuKernels(arguments.threads)
    torch.set_num_threads(kernels.threads)
    print("| Shape | Format | Tokens/s | bfloat16, tokens/s | Ratio (range) |\n|---|---|---|---|---|")
    for model in arguments.models:
        twin = _engine(SHAPES[model], kernels)
        for name in arguments.formats:
            spec = dataclasses.replace(SHAPES[model], quantization=read_quantization(FORMATS[name].config))
            print(
                f"| {model} | {name} | {_row(_engine(spec, kernels), twin, arguments.rounds)} |", flush=True
            )


if __name__ == "__main__":
    main()
