"""Random weights that are the same on every machine and rank, and take no time to make."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from seriatim.cluster.cli.gpu_check.formats import FORMATS
from seriatim.cluster.cli.gpu_check.models import is_toy, step_bytes
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices import gpu
from seriatim.workers.loader.quantization.registry import method_of, read_quantization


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
        method = method_of(config.spec)
        formats = (each for each in FORMATS.values() if method and read_quantization(each.config) == method)
        tensors: dict[str, str] = next((each.tensors for each in formats), {})
        self._code_types: dict[str, torch.dtype] = {
            name: getattr(torch, kind) for name, kind in tensors.items()
        }
        self._is_eight_bit = bool(method and method.bits_per_weight >= 8)
        is_fp8 = torch.float8_e4m3fn in self._code_types.values()
        # For weights of a real size.
        self._scale = 2**-5 if is_fp8 else 2**-12 if self._is_eight_bit else 2**-9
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
            middle = 0x7F7F7F7F if self._is_eight_bit else 0x77777777
            return torch.full(shape, middle, dtype=dtype, device=self._device)
        if dtype == torch.float8_e4m3fn:  # Codes below 2, or NVFP4's scales from 1 to 2.
            run = self._bytes & 0xBF if name.endswith("weight") else self._bytes % 8 + 0x38
            return repeated(run, count).view(dtype).view(shape)
        if name.endswith((".scales", "weight_scale", "weight_scale_inv", "weight_scale_2")):
            return torch.full(shape, self._scale, dtype=dtype, device=self._device)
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
        return name.endswith(tuple(self._code_types))

    def stored_as(self, name: str) -> tuple[tuple[int, ...], torch.dtype | None]:
        return (), next((dtype for ending, dtype in self._code_types.items() if name.endswith(ending)), None)

    def ignore(self, name: str) -> None:
        """Nothing is stored, so nothing can be left over."""

    def ignore_under(self, prefixes: tuple[str, ...]) -> None:
        """The same."""

    def check_nothing_left(self) -> None:
        """The same."""
