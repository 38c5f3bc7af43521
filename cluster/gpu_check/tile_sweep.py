"""Every linear tile and some of its variants at every size, for tuning kernels/triton/tiles.py."""

from dataclasses import replace
from itertools import islice

import torch
from gpu_sections.kernel_speed import linear_problems
from gpu_sections.shapes import is_toy

from seriatim.kernels.triton import tiles
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.models.spec import ModelSpec


def run(spec: ModelSpec) -> bool:
    gpu = Gpu(torch.bfloat16)
    chip = gpu.kernels.chip
    variants = [
        tiles.fitted(replace(tile, stages=stages, unroll=unroll), chip)
        for tile in tiles.LINEAR_TILES
        for stages in (3, tile.stages, 8)
        for unroll in (tile.unroll, 2 * tile.unroll)
    ]
    candidates = list(filter(None, dict.fromkeys(variants)))
    print("| layer | rows | cuBLAS, µs | chosen, µs | the fastest three |\n|---|---|---|---|---|")
    for name, rows, columns, problem in islice(linear_problems(gpu, spec), 1 if is_toy(spec) else None):
        tallest = max(16, tiles.power_of_two(rows))
        times = {
            tile: problem.ours(tile) for tile in candidates if min(tallest // 4, 64) <= tile.rows <= tallest
        }
        chosen = tiles.linear_tile(chip, tiles.power_of_two(rows), columns, 2)
        best = "; ".join(f"{times[tile]:.1f} {tile}" for tile in sorted(times, key=times.__getitem__)[:3])
        print(f"| {name} | {rows} | {problem.cublas():.1f} | {problem.ours():.1f} {chosen} | {best} |")
    return True
