"""Repeats every four-bit tile while other work competes for the GPU. A race shows as other bits."""

from collections.abc import Iterator

import torch

from seriatim.cluster.cli.gpu_check import inputs
from seriatim.cluster.cli.gpu_check.models import expert_model, is_toy, scaled
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.kernels.triton.tile_set import Matmul
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.startup.tuning.trial import MatmulTrial, noise

_EXPERTS = 8


def _quarantine(gpu: Gpu, spec: ModelSpec) -> Iterator[tuple[str, MatmulTrial]]:
    kernels = gpu.kernels
    width = spec.hidden_size
    dense = Matmul("four-bit", "", scaled(spec, 256), width, width, float32_out=True)
    stack = kernels.pack_experts([(inputs.matrix("mxfp4", width, width), None)] * _EXPERTS, _EXPERTS)
    routed = dense._replace(num_experts=_EXPERTS, held_experts=_EXPERTS, per_token=2)
    yield "mxfp4 experts", MatmulTrial(kernels, routed, [stack])
    for name, kind in [("int4", "int4"), ("int4, widened in float32", "inexact")]:
        yield name, MatmulTrial(kernels, dense, [kernels.pack_linear(inputs.matrix(kind, width, width))])


def run(spec: ModelSpec, report: Report) -> None:
    gpu = Gpu(torch.bfloat16)
    kernels = gpu.kernels
    tiles = kernels.tiles.allowed("four-bit")
    trials = dict(_quarantine(gpu, expert_model(spec)))
    with kernels.compiling():
        for trial in trials.values():
            for tile in tiles:
                trial.result(tile)

    repeats = 1 if is_toy(spec) else 300
    competitor = torch.cuda.Stream()
    ballast = noise(kernels, scaled(spec, 64 << 20))
    for name, trial in trials.items():
        expected = trial.result(tiles[-1]).view(torch.int32)
        for tile in tiles:
            with report.attempt(f"{name}, {tile}"):
                differences = []
                for _ in range(repeats):
                    with torch.cuda.stream(competitor):
                        ballast.neg_()
                    differences.append((trial.result(tile).view(torch.int32) != expected).any())
                count = int(torch.stack(differences).sum())
                report.row(weights=name, tile=str(tile), runs=repeats, with_other_bits=count)
                if count:
                    report.fail(f"the four-bit tile {tile} does not always give the smallest tile's bits")
