"""Builds every kernel that serving would, for GPUs that are not here, and looks for faults in each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seriatim.cluster.cli.gpu_check.faults import TENSOR_CORES, machine_faults, source_faults
from seriatim.cluster.cli.gpu_check.inputs import Side
from seriatim.cluster.cli.gpu_check.layer_checks import LAYER_CHECKS, NUM_ADAPTERS, RANK
from seriatim.cluster.cli.gpu_check.machine_code import disassemble
from seriatim.cluster.cli.gpu_check.models import is_toy, layers_of_every_kind
from seriatim.cluster.cli.gpu_check.offline import (
    CHIPS,
    MOST_ROWS,
    MOST_TOKENS,
    AbsentPeers,
    OfflineModel,
    absent_kernels,
    build,
    ints,
)
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.kernels.matrices import Encoding
from seriatim.kernels.triton.backend import TritonKernels
from seriatim.kernels.triton.launcher import Launch
from seriatim.kernels.triton.tiles import Chip
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.worker import LoraLimits
from seriatim.workers.devices.host import Host
from seriatim.workers.runner.graph_shapes import PassShape
from seriatim.workers.startup.tuning.trial import MatmulTrial

_WARM_UP_SHAPES = [
    *(PassShape(1 << power, 1 << power, 0) for power in range(MOST_ROWS.bit_length())),
    *(PassShape(1 << power, 0, 1) for power in range(1, MOST_TOKENS.bit_length())),
]
# None of these may need a kernel that the sizes above did not.
_BETWEEN = [
    PassShape(3, 3, 0),
    PassShape(3, 1, 1),
    PassShape(17, 0, 1),
    PassShape(48, 32, 1),
    PassShape(200, 200, 0),
    PassShape(777, 15, 1),
    PassShape(5001, 0, 7),
]
# Where the tiles were chosen so that none spills, at real sizes. Elsewhere a spill is reported, and costs
# only time.
_TUNED_FOR = 90


def _launch_the_rest(model: OfflineModel, spec: ModelSpec) -> None:
    """The tiles that timing may choose, and the kernels of other layouts, weights and families."""
    kernels = model.kernels
    for matmul, weights in list(kernels.matmuls.items()):
        trial = MatmulTrial(kernels, matmul, list(weights.values()))
        for tile in kernels.tiles.candidates(matmul):
            trial.launch(tile, trial.weights[0])
    _launch_inexact(kernels)
    for check in LAYER_CHECKS:
        list(check(Side(Host(kernels), spec, kernels.activation_dtype)))
    row = ints(1, spec.hidden_size).to(kernels.activation_dtype)
    AbsentPeers(kernels, 4).gather_columns(row, row.repeat(1, 4))
    kernels.silu_and_mul(row.repeat(1, 2), row)
    if spec.experts:
        kernels.add_subtrees(ints(4, 1, spec.hidden_size).float(), ints(4), row)


def _launch_inexact(kernels: TritonKernels) -> None:
    """Scales that are not here count as exact. Those that 16 bits would round take other kernels."""
    for matmul, weights in list(kernels.matmuls.items()):
        weight = next(iter(weights.values()))
        if weight.widens_in_pairs and weight.encoding is not Encoding.MXFP4 and weight.row_scales is None:
            trial = MatmulTrial(kernels, matmul, [replace(weight, widens_in_pairs=False)])
            trial.launch(kernels.tiles.choose(matmul), trial.weights[0])


def _inspect(
    launch: Launch, compiled: Any, chip: Chip, dtype: str, is_tuned: bool, report: Report
) -> list[str]:
    code = disassemble(compiled.asm["cubin"])
    faults = [
        *source_faults(launch.name, compiled.asm, dtype, launch.options.get("launch_pdl", False)),
        *machine_faults(code, compiled.metadata.shared, chip),
    ]
    if code.spilled_bytes and is_tuned:
        faults.append("spills registers")
    report.row(
        kernel=str(launch),
        warps=launch.options["num_warps"],
        registers=code.registers,
        spilled_bytes=code.spilled_bytes,
        shared_bytes=compiled.metadata.shared,
        tensor_cores=" ".join(sorted(set(TENSOR_CORES.findall(compiled.asm["ptx"])))),
        faults="; ".join(faults),
    )
    return [f"{launch} {fault}" for fault in faults]


def _check(spec: ModelSpec, dtype: str, chip: Chip, ptx_dir: Path | None, report: Report) -> None:
    kernels = absent_kernels(chip, dtype)
    spec = replace(spec, num_layers=layers_of_every_kind(spec, 2))
    model = OfflineModel(spec, kernels)
    with_options = OfflineModel(spec, kernels, fp8_cache=True, lora=LoraLimits(NUM_ADAPTERS, RANK))

    def steps(shapes: Sequence[PassShape]) -> dict[str, tuple[Launch, Any]]:
        def work() -> None:
            for shape in shapes:
                model.sample(model.forward(shape))
                with_options.forward(shape)

        return {compiled.hash: (launch, compiled) for launch, compiled in build(kernels, work)}

    report.note(f"For sm_{chip.capability} in {dtype}, with ptxas {kernels.identity()['ptxas']}:")
    built = steps(_WARM_UP_SHAPES)
    faults = [
        f"{launch} would be compiled during a request"
        for key, (launch, _) in steps(_BETWEEN).items()
        if key not in built
    ]
    for launch, compiled in build(kernels, lambda: _launch_the_rest(model, spec)):
        built.setdefault(compiled.hash, (launch, compiled))

    counts = Counter[str]()
    is_tuned = chip.capability == _TUNED_FOR and dtype != "float32" and not is_toy(spec)
    for launch, compiled in sorted(built.values(), key=lambda each: str(each[0])):
        faults += _inspect(launch, compiled, chip, dtype, is_tuned, report)
        counts[launch.name] += 1
        if ptx_dir:
            name = f"sm_{chip.capability}-{dtype}-{launch.name}-{counts[launch.name]}.ptx"
            (ptx_dir / name).write_text(compiled.asm["ptx"])
    if faults:
        report.fail(f"sm_{chip.capability} in {dtype}", "\n".join(faults))


def run(
    spec: ModelSpec, report: Report, targets: Sequence[int], dtypes: Sequence[str], ptx_dir: Path | None
) -> None:
    for target in targets:
        for dtype in dtypes:
            with report.attempt(f"sm_{target} in {dtype}"):
                if ptx_dir:
                    ptx_dir.mkdir(parents=True, exist_ok=True)
                _check(spec, dtype, CHIPS[target], ptx_dir, report)
    if not report.has_failed:
        report.note(f"All {len(targets) * len(dtypes)} builds passed.")
