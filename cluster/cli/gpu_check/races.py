"""Repeats every quantised tile while other work competes for the GPU. A race shows as other bits."""

from collections.abc import Iterator

import torch

from seriatim.cluster.cli.gpu_check import inputs
from seriatim.cluster.cli.gpu_check.models import expert_model, is_toy, scaled
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.kernels.triton.matmul_calls import kernel_of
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
    for kind in ("int4", "inexact int4", "nvfp4", "inexact fp8", "int8"):
        yield kind, MatmulTrial(kernels, dense, [kernels.pack_linear(inputs.matrix(kind, width, width))])


def run(spec: ModelSpec, report: Report) -> None:
    gpu = Gpu(torch.bfloat16)
    kernels = gpu.kernels
    trials = dict(_quarantine(gpu, expert_model(spec)))
    tiles = {name: kernels.tiles.allowed(kernel_of(trial.weights[0])) for name, trial in trials.items()}
    with kernels.compiling():
        for name, trial in trials.items():
            for tile in tiles[name]:
                trial.result(tile)

    repeats = 1 if is_toy(spec) else 300
    competitor = torch.cuda.Stream()
    ballast = noise(kernels, scaled(spec, 64 << 20))
    for name, trial in trials.items():
        expected = trial.result(tiles[name][-1]).view(torch.int32)
        for tile in tiles[name]:
            with report.attempt(f"{name}, {tile}"):
                differences = []
                for _ in range(repeats):
                    with torch.cuda.stream(competitor):
                        ballast.neg_()
                    differences.append((trial.result(tile).view(torch.int32) != expected).any())
                count = int(torch.stack(differences).sum())
                report.row(weights=name, tile=str(tile), runs=repeats, with_other_bits=count)
                if count:
                    report.fail(f"the tile {tile} of {name} does not always give the smallest tile's bits")
