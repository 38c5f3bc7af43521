"""Estimates a step's time on an H100 from its compiled kernels, and what each optimisation is worth.

python benchmarks/cost_model.py [--model NAME] [--kernels] [--fp8-cache] [--adapters]

It needs no GPU, and nothing that it prints is a measurement. Launches, programs, registers, spills and loop
lengths come from the compiler, and bytes from the shapes. The rates in `H100` are assumptions. A kernel takes
the longest of its memory, tensor-core and instruction times, plus a fixed cost for its launch.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import Tensor

from seriatim.cluster.cli.gpu_check.machine_code import Instruction, MachineCode, disassemble
from seriatim.cluster.cli.gpu_check.models import MODELS, busy_experts, experts_of
from seriatim.cluster.cli.gpu_check.offline import CHIPS, OfflineModel, absent_kernels, build
from seriatim.cluster.cli.gpu_check.report import Table
from seriatim.cluster.cli.gpu_check.workloads import Workload, workloads
from seriatim.kernels.interface import Kernels
from seriatim.kernels.matrices import Linear
from seriatim.kernels.triton import attention, four_bit, linear
from seriatim.kernels.triton.backend import TritonKernels
from seriatim.kernels.triton.launcher import Launch, cdiv
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.worker import LoraLimits
from seriatim.workers.runner.graph_shapes import PassShape

CHIP = CHIPS[90]


class H100:
    """The assumed rates, by the microsecond."""

    BYTES = 3.0e6  # With most multiprocessors loading.
    BYTES_AN_SM = 45e3  # The most that one can keep in flight.
    FLOPS_AN_SM = 6.0e6
    WARP_INSTRUCTIONS_AN_SM = 4 * 1700
    LINK_BYTES = 300e3
    LAUNCH_US = 2.5  # In a graph, from one kernel's last load to the next one's first.
    DEPENDENT_LAUNCH_US = 1.7
    HOST_LAUNCH_US = 28  # Of Python and Triton, with no graph.
    TILE_START_US = 1.5  # To fill a tile's pipeline and store it, unless the next tile overlaps that.
    NCCL_US = 9
    PEER_US = 3
    RECURRENT_TOKEN_US = 0.6  # One turn of a loop over tokens, which waits for the turn before it.


@dataclass(frozen=True)
class Design:
    """Today's, unless something is turned off."""

    mixed_graphs: bool = True
    paired_widening: bool = True
    peer_gathers: bool = True
    edge_masks: bool = True
    persistent_tiles: bool = True
    fusion: bool = True
    dependent_launch: bool = True


@dataclass(frozen=True)
class Work:
    """What one launch does. Instructions are counted by the warp, in its matrix loop alone."""

    busy_programs: float
    bytes: float
    flops: float = 0
    instructions: float = 0
    least_us: float = 0


def kernels_for(design: Design) -> TritonKernels:
    class Designed(TritonKernels):
        if not design.fusion:
            gated_linear = Kernels.gated_linear
            mix_and_norm = Kernels.mix_and_norm
            one_program_logits = 0

        def _with_widening(self, weight: Linear) -> Linear:
            return super()._with_widening(weight) if design.paired_widening else weight

    kernels = absent_kernels(CHIP, "bfloat16", Designed)
    kernels.uses_pdl = design.dependent_launch
    for kernel, tile in kernels.tiles.everything():
        if tile.persistent and not design.persistent_tiles:
            kernels.tiles.exclude(kernel, tile)
    return kernels


def size(value: Any) -> int:
    tensor = getattr(value, "base", value)  # A TMA descriptor has its tensor there.
    return tensor.nbytes if isinstance(tensor, Tensor) else 0


def matmul_work(launch: Launch, code: MachineCode, spec: ModelSpec) -> Work:
    values = launch.values
    rows = values["num_rows"]
    weight_bytes = size(values["weight"]) + size(values.get("scales")) + size(values.get("row_scales"))
    row_tiles: float = cdiv(rows, values["ROWS"])
    if values.get("starts") is not None:
        count = len(values["starts"]) - 1  # Experts, or latent attention's heads, which are all busy.
        experts = experts_of(spec)
        is_routed = count == experts.count and values["depth"] > spec.options.get("kv_lora_rank", 0)
        busy = busy_experts(count, experts.per_token, rows // experts.per_token) if is_routed else count
        weight_bytes *= busy / count
        row_tiles = max(busy, rows / values["ROWS"] + busy / 2)
    tiles = row_tiles * cdiv(values["num_columns"], values["COLUMNS"])
    is_quantized = values.get("scales") is not None
    turn = four_bit.PACKED_TILE.value if is_quantized else values.get("UNROLL", 1) * linear.K_TILE.value
    loop = code.matrix_loop() if launch.name != "persistent_linear" else []  # That one has the store in it.
    return Work(
        tiles,
        weight_bytes + size(values["x"]) + size(values["out"]),
        2 * tiles * values["ROWS"] * values["COLUMNS"] * values["depth"],
        tiles * cdiv(values["depth"], turn) * len(loop) * values["num_warps"],
    )


def skippable(loop: list[Instruction]) -> int:
    """The most instructions that one branch in the loop passes over, which in attention are the masks'."""
    forward = [each for each in loop if each.target and each.address < each.target <= loop[-1].address]
    return max(
        (sum(branch.address < i.address < branch.target for i in loop) for branch in forward), default=0
    )


def attention_work(launch: Launch, code: MachineCode, workload: Workload, design: Design) -> Work:
    values = launch.values
    window = values["WINDOW"] or math.inf
    kv_tile = attention.KV_TILE.value
    width = values["LEAD"] + values["HEAD_DIM"]
    token_bytes = (1 if values["LEAD"] else 2 * values["KV_HEADS"]) * width * values["keys"].element_size()
    loop = code.matrix_loop()
    if launch.name == "decode_splits":
        streams = values["max_tokens"]
        seen = min(workload.context, window)
        programs = streams * values["KV_HEADS"] * math.ceil(seen / attention.SPLIT.value)
        turns = streams * values["KV_HEADS"] * math.ceil(seen / kv_tile)
        moved = streams * seen * token_bytes
        length = len(loop)
    else:
        programs = cdiv(workload.prompt * values["GROUP"], values["ROWS"]) * values["KV_HEADS"]
        turns = programs * (min(workload.prompt / 2, window) / kv_tile + 0.5)
        moved = workload.prompt * token_bytes + size(values["queries"]) + size(values["out"])
        edge_turns = programs * (2 if values["WINDOW"] else 1) if design.edge_masks else turns
        length = len(loop) - skippable(loop) * max(0, 1 - edge_turns / turns)
    flops = 4 * turns * values["ROWS"] * kv_tile * values["DIMS"]
    return Work(programs, moved, flops, turns * length * values["num_warps"])


def recurrent_work(launch: Launch, workload: Workload) -> Work:
    """Each sequence's state is read and written once. A prompt's tokens follow one another."""
    values = launch.values
    states = 2 * (workload.streams + bool(workload.prompt)) * size(values["states"][0])
    moved = states + sum(size(values.get(name)) for name in ("x", "mixed", "out"))
    return Work(launch.num_programs, moved, least_us=workload.prompt * H100.RECURRENT_TOKEN_US)


def adapter_work(launch: Launch) -> Work:
    """With every slot in use, at the highest rank."""
    values = launch.values
    weights = values.get("a", values.get("b"))
    units = min(len(weights), values["num_rows"])
    rows = size(values.get("x")) + 2 * size(values.get("out")) + size(values["partials"])
    return Work(
        launch.num_programs, rows + units * size(weights[0]), 2 * values["num_rows"] * weights[0].numel()
    )


def work_of(launch: Launch, code: MachineCode, spec: ModelSpec, workload: Workload, design: Design) -> Work:
    if "depth" in launch.values:
        return matmul_work(launch, code, spec)
    if launch.name in ("prefill", "decode_splits"):
        return attention_work(launch, code, workload, design)
    if launch.name in ("convolve", "delta_rule"):
        return recurrent_work(launch, workload)
    if launch.name in ("lora_shrink", "lora_expand"):
        return adapter_work(launch)
    looked_up = ("table", "cos", "sin", "keys", "values", "block_tables", "sums", "mixes")  # Little is read.
    moved = sum(size(value) for name, value in launch.values.items() if name not in looked_up)
    return Work(launch.num_programs, moved)


def microseconds(launch: Launch, work: Work) -> float:
    fixed = H100.DEPENDENT_LAUNCH_US if launch.options.get("launch_pdl") else H100.LAUNCH_US
    if launch.name == "gather_columns":
        return fixed + H100.PEER_US + size(launch.values["whole"]) / H100.LINK_BYTES
    waves = math.ceil(work.busy_programs / CHIP.multiprocessors)
    share = waves / work.busy_programs  # Of the work, on the busiest multiprocessor.
    memory = work.bytes / min(H100.BYTES, H100.BYTES_AN_SM * work.busy_programs)
    tensor = share * work.flops / H100.FLOPS_AN_SM
    issue = share * work.instructions / H100.WARP_INSTRUCTIONS_AN_SM
    if launch.name == "prefill":  # Its softmax waits for one product, and the next waits for it.
        tensor += issue
    if launch.name == "linear":
        tensor += waves * H100.TILE_START_US
    return fixed + max(memory, tensor, issue, work.least_us)


@cache
def machine_code(cubin: bytes) -> MachineCode:
    return disassemble(cubin)


@dataclass(frozen=True)
class Estimate:
    """A step, without its sampler. `kernels` has a row for each kind of launch."""

    ms: float
    launches: int
    kernels: dict[str, dict[str, Any]]


def estimate(spec: ModelSpec, workload: Workload, ranks: int, design: Design, **settings: Any) -> Estimate:
    model = OfflineModel(spec, kernels_for(design), ranks, **settings)
    model.ranks.uses_peer_memory = design.peer_gathers
    shape = PassShape(workload.streams + workload.prompt, workload.streams, int(workload.prompt > 0))
    built = build(model.kernels, lambda: model.forward(shape))
    kinds: dict[str, dict[str, Any]] = {}
    for launch, compiled in built:
        code = machine_code(compiled.asm["cubin"])
        work = work_of(launch, code, spec, workload, design)
        facts = {
            "busy_programs": round(work.busy_programs),
            "registers": code.registers,
            "spilled_bytes": code.spilled_bytes,
            "loop_length": len(code.matrix_loop()),
            "MB": work.bytes / 1e6,
        }
        row = kinds.setdefault(str(launch), facts | {"launches": 0, "estimated_us": 0.0})
        row["launches"] += 1
        row["estimated_us"] += microseconds(launch, work)
    messages = model.ranks.nccl_messages  # After each, a copy puts the columns in their places.
    gathers = sum(
        H100.NCCL_US + H100.LAUNCH_US + each / H100.LINK_BYTES + 2 * each / H100.BYTES for each in messages
    )
    launches = len(built) + 2 * len(messages)
    took = gathers + sum(row["estimated_us"] for row in kinds.values())
    if workload.prompt and not design.mixed_graphs:
        took = max(took, launches * H100.HOST_LAUNCH_US)
    return Estimate(took / 1000, launches, kinds)


def changes(spec: ModelSpec) -> list[tuple[str, Workload, int]]:
    """Each optimisation, with the workload and the number of GPUs on which it shows."""
    headline, _, crowd, _, mixed, prefill = workloads(spec)
    widenings = [("paired_widening", each, 1) for each in (headline, crowd, prefill)]
    return [
        ("mixed_graphs", mixed, 1),
        *(widenings if spec.quantization else []),
        ("peer_gathers", headline, 4),
        ("edge_masks", prefill, 1),
        ("persistent_tiles", prefill, 1),
        ("fusion", headline, 1),
        ("fusion", prefill, 1),
        ("dependent_launch", headline, 1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b", help="Whose shapes to use.")
    parser.add_argument("--kernels", action="store_true", help="Show each workload's kernels too.")
    parser.add_argument("--fp8-cache", action="store_true", help="As with --kv-cache-dtype fp8.")
    parser.add_argument("--adapters", action="store_true", help="With 8 adapters of rank 16 in use.")
    arguments = parser.parse_args()
    settings = {"fp8_cache": arguments.fp8_cache, "lora": LoraLimits(8, 16) if arguments.adapters else None}
    spec = MODELS[arguments.model]
    table = Table()
    today: Callable[[Workload, int], Estimate] = cache(
        lambda work, ranks: estimate(spec, work, ranks, Design(), **settings)
    )
    print(f"Estimates for {arguments.model} on an H100, whose {CHIP.multiprocessors} SMs share the programs.")
    for workload in workloads(spec):
        step = today(workload, 1)
        table.print({"workload": str(workload), "launches": step.launches, "estimated_ms": step.ms})
    for name, workload, ranks in changes(spec):
        with_it = today(workload, ranks)
        without = estimate(spec, workload, ranks, replace(Design(), **{name: False}), **settings)
        table.print(
            {
                "optimisation": name.replace("_", " "),
                "workload": str(workload) + (f", {ranks} GPUs" if ranks > 1 else ""),
                "launches_without": without.launches,
                "launches": with_it.launches,
                "estimated_ms_without": without.ms,
                "estimated_ms": with_it.ms,
                "estimated_gain": without.ms / with_it.ms,
            }
        )
    for workload in workloads(spec) if arguments.kernels else ():
        for kernel, row in today(workload, 1).kernels.items():
            table.print({"workload": str(workload), "kernel": kernel, **row})


if __name__ == "__main__":
    main()
