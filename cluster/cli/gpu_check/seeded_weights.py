"""Random weights that are the same on every machine and rank, and take no time to make."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from seriatim.cluster.cli.gpu_check.models import is_toy, step_bytes
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices import gpu
from seriatim.workers.loader.quantization.gptq import Gptq
from seriatim.workers.loader.quantization.mxfp4 import Mxfp4

_PACKED_SUFFIXES: dict[type, str] = {Gptq: "_proj.qweight", Mxfp4: "_blocks"}


class SeededWeights:
    """A stand-in for a checkpoint.

    Each tensor repeats one run of numbers, from a place that its name gives.

    The run comes from the host, because what a GPU's generator draws depends on the GPU's size. Its length is
    prime, so that no two rows are alike.
    """

    def __init__(self, config: WorkerConfig, device: torch.device | None = None) -> None:
        self.num_bytes = int(step_bytes(config.spec, 1 << 20))
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._device = device or gpu.CURRENT_GPU
        self._packed_suffix = _PACKED_SUFFIXES.get(type(config.spec.quantization))
        draw = np.random.default_rng(0)
        length = 10_007 if is_toy(config.spec) else 1_000_003
        self._normal = torch.from_numpy(draw.standard_normal(length, np.float32)).to(self._device)
        self._bytes = torch.from_numpy(draw.integers(0, 256, length, np.uint8)).to(self._device)

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self._dtype
        count = math.prod(shape)

        def repeated(run: Tensor, count: int) -> Tensor:
            start = zlib.crc32(name.encode()) % len(run)
            return run.roll(-start).repeat(-(-count // len(run)))[:count]

        if name.endswith("qzeros"):
            return torch.full(shape, 0x77777777, dtype=dtype, device=self._device)
        if name.endswith(".scales"):
            return torch.full(shape, 2**-9, dtype=dtype, device=self._device)
        if name.endswith("_scales"):
            return repeated(self._bytes % 2 + 119, count).view(shape)
        if not dtype.is_floating_point:
            return repeated(self._bytes, count * dtype.itemsize).view(dtype).view(shape)
        if name.endswith("bias"):  # A large one would send every token to the same experts.
            values = self._normal * 0.02
        elif len(shape) == 1:
            values = self._normal * 0.2 + 1
        else:
            values = self._normal * shape[1] ** -0.5
        return repeated(values.to(dtype), count).view(shape)

    def digest(self) -> str:
        return "seeded"

    def has(self, name: str) -> bool:
        return self._packed_suffix is not None and name.endswith(self._packed_suffix)

    def stored_as(self, name: str) -> tuple[tuple[int, ...], torch.dtype | None]:
        return (), None

    def ignore(self, name: str) -> None:
        """Nothing is stored, so nothing can be left over."""

    def ignore_under(self, prefixes: tuple[str, ...]) -> None:
        """The same."""

    def check_nothing_left(self) -> None:
        """The same."""
