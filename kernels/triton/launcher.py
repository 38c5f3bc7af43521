"""The one way in which kernels are compiled and launched."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from seriatim.kernels.interface import Kernels, row_stride
from seriatim.kernels.triton.tile_set import TileSet
from seriatim.kernels.triton.tiles import Chip
from seriatim.kernels.triton.toolchain import MMA_SYNC_SWITCHES

ROW_TILE_ELEMENTS = 2048
_MOST_COMPILE_THREADS = 16


def cdiv(total: int, part: int) -> int:
    return -(-total // part)


class Launch(NamedTuple):
    """One call of a Triton kernel. `options` has its grid, its constants and the compiler's settings."""

    kernel: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def values(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.options

    @property
    def num_programs(self) -> int:
        return int(math.prod(self.options["grid"]))

    def __str__(self) -> str:
        """Enough to tell the launches of one layer apart."""
        values = self.values
        words = [self.name]
        if "depth" in values:
            words.append(f"{values['num_columns']} × {values['depth']}")
            words.append(f"tile {values['ROWS']}x{values['COLUMNS']}")
        if values.get("WINDOW"):
            words.append("windowed")
        return ", ".join(words)


class Launcher(Kernels):
    """What the Triton back end's calls share: the chip, its tiles, and the launch itself."""

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        self.device = device
        self.activation_dtype = dtype
        self.chip = chip
        self.tiles = TileSet(chip, dtype.itemsize)
        self.uses_pdl = chip.has_pdl and os.environ.get("SERIATIM_DISABLE_PDL", "0") == "0"
        self.only_compiles = False
        self._launched: dict[str, Any] = {}
        self._recorded: list[Launch] | None = None

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        if "PDL" in kernel.arg_names:
            options |= {"PDL": self.uses_pdl, "launch_pdl": self.uses_pdl}
        self._launched[kernel.fn.__name__] = kernel
        # Left to fuse a multiply and an add, the compiler could do so in one kernel and not in its twin.
        options |= {"grid": grid, "warmup": self.only_compiles, "enable_fp_fusion": False}
        launch = Launch(kernel, arguments, options)
        if self._recorded is not None:
            self._recorded.append(launch)
        self.run(launch)

    def run(self, launch: Launch) -> Any:
        """The one call into Triton. Returns the compiled kernel."""
        return launch.kernel.run(*launch.arguments, **launch.options)

    @contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        """Gives the launches that are made inside, which keep their tensors alive and can be run again."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Inside, a launch writes nothing. Its kernel is compiled, on every core, by the time the block ends.

        A kernel that does not compile is tried again, and raises, when it is next launched.
        """
        threads = min(len(os.sched_getaffinity(0)), _MOST_COMPILE_THREADS)
        with (
            ThreadPoolExecutor(threads, "compile") as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),
        ):
            self.only_compiles = True
            try:
                yield
            finally:
                self.only_compiles = False
        self._forget_failures()

    def _forget_failures(self) -> None:
        """Triton 3.7 keeps a compile that failed, so a passing fault would be raised at every launch."""
        for kernel in self._launched.values():
            for compiled, *_ in getattr(kernel, "device_caches", {}).values():
                for key, each in list(compiled.items()):
                    if isinstance(each, triton.FutureKernel) and each.future.exception():
                        del compiled[key]

    @property
    def may_use_newer_mma(self) -> bool:
        is_held = all(os.environ.get(name) == "1" for name in MMA_SYNC_SWITCHES)
        return 90 <= self.chip.capability < 120 and not is_held

    def hold_to_mma_sync(self) -> None:
        """From now on, this process's kernels use only the matrix instruction that every generation has."""
        os.environ.update(dict.fromkeys(MMA_SYNC_SWITCHES, "1"))
        for kernel in self._launched.values():  # Triton reads the switches only for a kernel that it lacks.
            if isinstance(kernel, triton.JITFunction):
                kernel.device_caches.clear()

    def _launch_rowwise(
        self, kernel: Any, out: Tensor, columns: int, *arguments: Any, **options: Any
    ) -> None:
        rows = max(1, ROW_TILE_ELEMENTS // columns)
        grid = (cdiv(len(out), rows), cdiv(out.shape[1], columns))
        options |= {"ROWS": rows, "COLUMNS": columns, "num_warps": min(16, rows * columns // 512)}
        self.launch(kernel, grid, *arguments, row_stride(out), **options)

    def _scratch(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
