"""Building every kernel that serving would, for GPUs that are not here.

The real model code runs on tensors with no storage, and each launch compiles and does nothing more. So
what is built is exactly what a worker builds, and a size that forced a recompile would show.
"""

import dataclasses
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from gpu_sections import inputs
from gpu_sections.shapes import SeededWeights, worker_config
from triton.backends.compiler import GPUTarget

from seriatim.kernels.interface import Batch, Gate, Logprobs, Routing
from seriatim.kernels.triton.backend import TritonKernels
from seriatim.kernels.triton.tiles import GROUPED_TILES, LINEAR_TILES, Chip, fitted
from seriatim.workers.collectives import SingleRank
from seriatim.workers.devices.host import Host
from seriatim.workers.masks import mask_words
from seriatim.workers.models.decoder import Decoder
from seriatim.workers.models.parameters import load_parameters
from seriatim.workers.models.spec import ModelSpec
from seriatim.workers.seats import Seats
from seriatim.workers.sharding import shard

CHIPS = {
    chip.capability: chip
    for chip in (
        Chip(80, 108, 163 << 10),  # A100
        Chip(86, 72, 99 << 10),  # A10
        Chip(89, 142, 99 << 10),  # L40S
        Chip(90, 132, 227 << 10),  # H100
        Chip(100, 148, 227 << 10),  # B200
        Chip(120, 170, 99 << 10),  # RTX 5090
    )
}
_MATMULS = ("linear", "grouped_linear", "prefill", "decode_splits")
_TENSOR_CORES = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)")
_MOST_TOKENS, _MOST_ROWS = 8192, 256
_META = torch.device("meta")


class _AbsentDriver:
    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, device: int) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


class _Compiler(TritonKernels):
    def __init__(self, dtype: torch.dtype, chip: Chip) -> None:
        super().__init__(_META, dtype, chip)
        self.built: dict[str, tuple[Any, dict[str, Any]]] = {}

    def run(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        compiled = kernel.run(*arguments, **options, warmup=True)
        self.built.setdefault(compiled.hash, (compiled, options))


class _Model:
    """Two layers meet every kernel, since only the first norm differs."""

    def __init__(self, spec: ModelSpec, dtype: str, chip: Chip) -> None:
        spec = dataclasses.replace(spec, num_layers=2)
        config = worker_config(spec, dtype, max_num_batched_tokens=_MOST_TOKENS, max_num_seqs=_MOST_ROWS)
        self.kernels = kernels = _Compiler(getattr(torch, dtype), chip)
        self._parameters = load_parameters(SeededWeights(config, _META), spec, shard(spec, 1), 0, kernels)
        self._decoder = Decoder(config, self._parameters, shard(spec, 1), 0, kernels)
        self._seats = Seats(config, Host(kernels))
        shape = (1 << 16, config.block_size, spec.num_kv_heads, spec.head_dim)
        self._caches = [kernels.new_cache(*shape, kernels.activation_dtype)] * spec.num_layers

    def step(self, num_tokens: int, num_sequences: int, num_decodes: int) -> None:
        kernels, state, tokens, rows = (
            self.kernels,
            self._seats.sampling,
            _ints(num_tokens),
            _ints(num_sequences),
        )
        starts = _ints(num_sequences + 1)
        batches = [Batch(tokens, tokens, starts, table, num_decodes) for table in self._seats.block_tables]
        self._decoder.forward(tokens, batches, self._caches, SingleRank())
        logits, top = self._decoder.logits(rows, SingleRank()), _ints(num_sequences, 20)
        kernels.adjust_logits(logits, rows, rows, state, logits)
        kernels.apply_mask(logits, rows, _ints(num_sequences, mask_words(logits.shape[1])), logits.shape[1])
        kernels.sample(logits, rows, rows, state, rows, rewrite=True)
        kernels.logprobs(logits, rows, rows, Logprobs(rows.float(), rows, top, top.float()))

    def every_linear_tile(self) -> None:
        """Also those that only another model or a shard of this one would choose."""
        weight, dtype = self._parameters.layers[0].output, self.kernels.activation_dtype
        x, out = (_ints(1, width).to(dtype) for width in (weight.in_features, weight.out_features))
        table = LINEAR_TILES if weight.scales is None else GROUPED_TILES
        for listed in table if dtype != torch.float32 else ():
            if tile := fitted(listed, self.kernels.chip):
                self.kernels.linear(x, weight, out, tile)

    def every_expert_kernel(self, spec: ModelSpec, formats: Sequence[str]) -> None:
        """Every tile in each format, with gate and without in turn, and what only several ranks launch."""
        kernels, dtype, width = self.kernels, self.kernels.activation_dtype, spec.hidden_size
        routing, x = (
            Routing(8, 0, _ints(1, 1), _ints(1, 1).float(), _ints(1), _ints(2)),
            _ints(1, width).to(dtype),
        )
        for kind in formats if dtype != torch.float32 else ():
            weight = kernels.pack_experts([(inputs.matrix(kind, 128, width), None)], 1)
            for index, listed in enumerate(GROUPED_TILES):
                gate, out = (Gate(), _ints(1, 64).to(dtype)) if index % 2 else (None, _ints(1, 128).float())
                if tile := fitted(listed, kernels.chip):
                    kernels.expert_linear(x, weight, routing, gate, out, tile)
        kernels.add_subtrees(_ints(4, 1, width).float(), _ints(4), x)


def _ints(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int32, device=_META)


def _resources(cubin: bytes) -> tuple[int, int]:
    """Registers a thread, and the bytes of stack that it spills to."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    if found is None:
        raise RuntimeError("cuobjdump reported no resource usage")
    return int(found[1]), int(found[2])


def _free_sums(ttir: str) -> Iterable[str]:
    """The shapes of float reductions over more than two elements, whose order the compiler chooses."""
    pattern = r'"tt\.reduce".*?axis = (\d+).*?\}\) : \(tensor<([\dx]+)x\w+>'
    for found in re.finditer(pattern, ttir, re.DOTALL):
        if "arith.addf" in found[0] and int(found[2].split("x")[int(found[1])]) > 2:
            yield found[2]


def faults(name: str, asm: dict[str, Any], shared_bytes: int, chip: Chip, dtype: str) -> list[str]:
    found = [f"sums {shape} in the compiler's order" for shape in _free_sums(asm["ttir"])]
    if shared_bytes > chip.shared_bytes:
        found.append(f"does not fit in {chip.shared_bytes} bytes of shared memory")
    if name in _MATMULS and dtype != "float32" and not _TENSOR_CORES.search(asm["ptx"]):
        found.append("uses no tensor cores")
    if set(re.findall(r"kWidth = (\d+)", asm["ttgir"])) - {"2"}:
        found.append("feeds K to the tensor cores in another order")
    return found


def _check(spec: ModelSpec, dtype: str, chip: Chip, ptx_dir: Path | None) -> bool:
    triton.runtime.driver.set_active(_AbsentDriver(chip.capability))
    model = _Model(spec, dtype, chip)
    for size in (1 << power for power in range(_MOST_TOKENS.bit_length())):
        model.step(size, min(size, _MOST_ROWS), size if size <= _MOST_ROWS else 0)
    rehearsed = set(model.kernels.built)
    for sizes in [
        (3, 3, 3),
        (3, 2, 1),
        (17, 1, 0),
        (48, 33, 32),
        (200, 200, 200),
        (777, 16, 15),
        (5001, 7, 0),
    ]:
        model.step(*sizes)
    recompiled = [model.kernels.built[key][0].name for key in model.kernels.built.keys() - rehearsed]
    model.every_linear_tile()
    if spec.experts:
        model.every_expert_kernel(spec, ["mxfp4", dtype, "shuffled"])

    print(f"\nsm_{chip.capability}, {dtype}\n")
    print("| kernel | tile | warps | registers | spilled bytes | shared bytes | tensor cores | faults |")
    print("|---|---|---|---|---|---|---|---|")
    passed, seen = not recompiled, Counter[str]()
    for kernel, options in sorted(model.kernels.built.values(), key=lambda built: built[0].name):
        found = faults(kernel.name, kernel.asm, kernel.metadata.shared, chip, dtype)
        tile = "x".join(str(options[key]) for key in ("ROWS", "COLUMNS", "TILE") if key in options)
        instructions = " ".join(sorted(set(_TENSOR_CORES.findall(kernel.asm["ptx"]))))
        cells = (kernel.name, tile, options["num_warps"], *_resources(kernel.asm["cubin"]))
        print("", *cells, kernel.metadata.shared, instructions, "; ".join(found), "", sep=" | ", flush=True)
        passed &= not found
        seen[kernel.name] += 1
        if ptx_dir:
            file = ptx_dir / f"sm_{chip.capability}-{dtype}-{kernel.name}-{seen[kernel.name]}-{tile}.ptx"
            file.write_text(kernel.asm["ptx"])
    if recompiled:
        print(f"Sizes between the powers of two compiled these again: {', '.join(sorted(recompiled))}")
    return passed


def run(spec: ModelSpec, targets: Sequence[int], dtypes: Sequence[str], ptx_dir: Path | None) -> bool:
    if ptx_dir:
        ptx_dir.mkdir(parents=True, exist_ok=True)
    results = {
        (target, dtype): _check(spec, dtype, CHIPS[target], ptx_dir) for target in targets for dtype in dtypes
    }
    failed = [f"sm_{target} in {dtype}" for (target, dtype), passed in results.items() if not passed]
    print(f"\nFAILED: {', '.join(failed)}" if failed else f"\nAll {len(results)} builds passed.")
    return not failed
