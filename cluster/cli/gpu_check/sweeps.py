"""Every tile that start-up would time, at every size. It is for tuning the untimed choices in `TILES`."""

from dataclasses import replace

from seriatim.cluster.cli.gpu_check.engine import start
from seriatim.cluster.cli.gpu_check.models import expert_model
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.startup.tuning.tuner import compile_candidates, time_tiles


def _sweep(spec: ModelSpec, report: Report, only_experts: bool) -> None:
    gpu = start(replace(spec, num_layers=min(spec.num_layers, 8)), report, graphs=False).gpu
    matmuls = sorted(each for each in gpu.kernels.matmuls if each.num_experts or not only_experts)
    compile_candidates(gpu, matmuls)
    for matmul in matmuls:
        name = f"{matmul.kernel}, {matmul.weights}, {matmul.columns} × {matmul.depth}"
        with report.attempt(f"{name}, {matmul.tokens} tokens"):
            times = time_tiles(gpu, matmul)
            ranked = sorted((took, str(tile)) for tile, took in times.items() if took is not None)
            untimed = next(iter(times))
            report.row(
                matmul=name,
                tokens=matmul.tokens,
                untimed_choice=str(untimed),
                us=times[untimed],
                all_by_us="; ".join(f"{took:.1f} {tile}" for took, tile in ranked),
                with_other_bits=", ".join(str(tile) for tile, took in times.items() if took is None),
            )


def of_the_model(spec: ModelSpec, report: Report) -> None:
    _sweep(spec, report, only_experts=False)


def of_experts(spec: ModelSpec, report: Report) -> None:
    _sweep(expert_model(spec), report, only_experts=True)
