"""The one way in which kernels are launched."""

from typing import Any

import torch
from torch import Tensor

from seriatim.kernels.interface import (
    Kernels,
)
from seriatim.kernels.triton.tiles import Chip


def cdiv(total: int, part: int) -> int:
    return -(-total // part)


class Launcher(Kernels):
    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        self.device, self.activation_dtype, self.chip = device, dtype, chip

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # Left to fuse a multiply and an add, the compiler could do so in one kernel and not in its twin.
        self.run(kernel, *arguments, grid=grid, enable_fp_fusion=False, **options)

    def run(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        """The one call into Triton, which the build with no GPU overrides."""
        kernel.run(*arguments, **options, warmup=False)

    def _scratch(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
