"""A rank's peak memory while it loads, against its share of the checkpoint. Linux only.

python benchmarks/loading_memory.py [--model NAME] [--quantization fp8] [--seeded NAME ...] [--layers N]

With no model, it writes seeded checkpoints at real shapes. Few layers are the harder case. With
--quantization fp8, the share is that of the checkpoint as it would be in FP8.
"""

import argparse
import dataclasses
import math
import multiprocessing
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from seriatim.cluster.cli.gpu_check.models import MODELS, worker_config
from seriatim.cluster.cli.gpu_check.seeded_weights import SeededWeights
from seriatim.cluster.config.quantization import read_quantized_spec
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.interface import Kernels
from seriatim.kernels.reference.backend import ReferenceKernels
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.loader.quantization.fp8_on_load import Fp8OnLoad, is_rounded
from seriatim.workers.loader.reader import WeightReader, Weights
from seriatim.workers.models.causal_lm import CausalLM


class _Written(SeededWeights):
    """Each tensor that a loader takes is also saved, as a shard of its own."""

    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        super().__init__(worker_config(spec), torch.device("cpu"))
        self._folder = folder

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        tensor = super().take(name, shape, dtype)
        save_file({name: tensor.half() if dtype == torch.float32 else tensor}, self._folder / name)
        return tensor


def _load(weights: Weights, spec: ModelSpec, kernels: Kernels, ranks: int = 1, spread: bool = False) -> None:
    """The last rank's share. With a short context, the rope's tables are too small to count."""
    last = SingleRank()
    last.rank = ranks - 1
    last.size = ranks
    CausalLM(worker_config(spec, max_model_len=16, expert_parallel=spread), weights, kernels, last)


def _checkpoints(arguments: argparse.Namespace) -> Iterator[tuple[str, ModelSpec, list[Path]]]:
    if arguments.model:
        source = ModelSource(arguments.model).pinned()
        spec = read_quantized_spec(source, read_json(source.require("config.json")), arguments.quantization)
        yield arguments.model, spec, source.weight_files()
        return
    for name in arguments.seeded:
        spec = dataclasses.replace(MODELS[name], num_layers=arguments.layers)
        with tempfile.TemporaryDirectory() as folder:
            _load(_Written(spec, Path(folder)), spec, ReferenceKernels())
            yield f"{name}, {spec.num_layers} layers", spec, list(Path(folder).iterdir())


def _status_bytes(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _peak(spec: ModelSpec, files: list[Path], ranks: int, spread: bool) -> float:
    """Of the last rank, over what Python and Numba held before. Mapped pages of the files count too."""
    kernels = CpuKernels()
    kernels.pack_linear(torch.zeros(1, 1, dtype=torch.bfloat16))  # Numba takes 50 MB for its first kernel.
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    weights = WeightReader(files, torch.bfloat16)
    _load(weights, spec, kernels, ranks, spread)
    peak = _status_bytes("VmHWM") - before
    whole = weights.num_bytes
    if isinstance(spec.quantization, Fp8OnLoad):  # Each weight that it rounds loses one of its two bytes.
        matrices = ((name, each.shape) for name, each in weights.sources.items() if len(each.shape) > 1)
        whole -= sum(math.prod(shape) for name, shape in matrices if is_rounded(name) and "embed" not in name)
    return peak / (whole / ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--quantization", help="For --model.")
    parser.add_argument("--seeded", nargs="+", choices=MODELS, default=["gpt-oss-20b", "qwen2.5-7b-gptq"])
    parser.add_argument("--layers", type=int, default=6)
    arguments = parser.parse_args()
    print("| Checkpoint | 1 rank | 4 ranks | 4 ranks, experts spread |\n|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, spec, files in _checkpoints(arguments):
            layouts = [(1, False), (4, False), *([(4, True)] if spec.experts else [])]
            peaks = [f"{pool.apply(_peak, (spec, files, *layout)):.2f}×" for layout in layouts]
            print("|", " | ".join([name, *peaks, ""][:4]), "|", flush=True)


if __name__ == "__main__":
    main()
