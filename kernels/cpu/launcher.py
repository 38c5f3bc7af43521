"""How CPU kernels are called: tensors as arrays, scratch memory, and the recording of a pass."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.cpu.jit import Array
from seriatim.kernels.cpu.simd import LANES
from seriatim.kernels.cpu.torch_watcher import TorchWatcher
from seriatim.kernels.interface import Kernels, row_stride

_CARRIERS = {
    torch.bfloat16: torch.uint16,
    torch.float16: torch.int16,
    torch.float8_e4m3fn: torch.uint8,
}
NO_VECTOR = np.empty(0, np.float32)
NO_MATRIX = np.empty((0, 0), np.float32)
NO_INDICES = np.empty(0, np.int32)
_Call = tuple[Callable[..., None], tuple[Any, ...]]


def array_of(tensor: Tensor) -> Array:
    # The kernels address memory directly, so a strided view would be misread in silence.
    if not tensor.is_contiguous():
        raise ValueError(f"CPU kernels need contiguous tensors, not strides {tensor.stride()}")
    return tensor.numpy()


def arrays_of(*tensors: Tensor) -> Sequence[Array]:
    return [array_of(tensor) for tensor in tensors]


def strided_array(matrix: Tensor) -> tuple[Array, int]:
    """All the memory that a matrix spans, and the distance between its rows."""
    span = (len(matrix) - 1) * row_stride(matrix) + matrix.shape[1]
    return matrix.as_strided((span,), (1,)).numpy(), matrix.stride(0)


def spanned_array(view: Tensor) -> Array:
    """All the memory that a view of any strides spans."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return view.as_strided((span,), (1,)).numpy()


def stored_array(tensor: Tensor) -> Array:
    return tensor.view(_CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()


class Launcher(Kernels):
    """What the CPU back end's calls share."""

    device = torch.device("cpu")
    activation_dtype = torch.float32

    def __init__(self, threads: int) -> None:
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)
        self._scratch_memory = np.empty((self.threads, 0), np.float32)
        self._tickets = np.zeros(1, np.int64)
        self._recording: list[_Call] | None = None

    def _run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        if self._recording is not None:
            self._recording.append((kernel, arguments))
        kernel(*arguments)

    def can_repeat(self, work: Callable[[], object]) -> bool:
        """Only our own kernels are recorded, so work in which torch computes or copies cannot be."""
        with TorchWatcher() as watcher:  # type: ignore[no-untyped-call]
            work()
        return not watcher.has_written

    def repeatable(self, work: Callable[[], object]) -> Callable[[], object]:
        """Checking tensors and making arrays of them takes as long as a small model's arithmetic."""
        calls: list[_Call] = []

        def repeat() -> None:
            for kernel, arguments in calls:
                kernel(*arguments)
            if not calls:
                self._recording = []
                try:
                    work()
                    calls.extend(self._recording)
                finally:
                    self._recording = None

        return repeat

    def _scratch(self, floats: int) -> Array:
        """At least that many floats for each thread, on cache lines of its own."""
        if self._scratch_memory.shape[1] < floats:
            self._scratch_memory = torch.empty(self.threads, floats + -floats % LANES).numpy()
            self._scratch_memory.fill(0)
        return self._scratch_memory
