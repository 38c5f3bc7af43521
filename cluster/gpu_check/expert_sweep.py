"""Every tile for experts and four-bit weights at every size, for tuning kernels/triton/tiles.py."""

from itertools import islice

import torch
from gpu_sections.expert_speed import ROWS, problems
from gpu_sections.shapes import is_toy, scaled

from seriatim.kernels.triton import tiles
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.models.spec import ModelSpec


def run(spec: ModelSpec) -> bool:
    gpu, most = Gpu(torch.bfloat16), 1 if is_toy(spec) else None
    candidates = list(filter(None, (tiles.fitted(tile, gpu.kernels.chip) for tile in tiles.GROUPED_TILES)))
    print("| kernel | rows | chosen, µs | the fastest three |\n|---|---|---|---|")
    for name, problem in islice(problems(gpu, spec), most):
        for rows in scaled(spec, *ROWS)[:most]:
            times = {tile: problem.ours(rows, tile) for tile in candidates}
            best = "; ".join(f"{times[tile]:.1f} {tile}" for tile in sorted(times, key=times.__getitem__)[:3])
            print(f"| {name} | {rows} | {problem.ours(rows):.1f} | {best} |")
    return True
