"""One NVIDIA GPU, with all work in order on torch's current stream."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seriatim.kernels.cache_dir import cache_dir
from seriatim.kernels.triton.backend import TritonKernels
from seriatim.kernels.triton.tiles import Chip
from seriatim.workers.devices.base import Array, Device, Download, Work
from seriatim.workers.errors import StartupError

CURRENT_GPU = torch.device("cuda")
_OR_CPU = "--device cpu serves without the GPU"


class Gpu(Device):
    """A CUDA device.

    Each copy goes through a pinned buffer of its own. Torch's host allocator hands one out again only after
    the copy that used it has run, so none is rewritten in flight and the host never waits for one.
    """

    kernels: TritonKernels
    runs_ahead = True

    def __init__(self, dtype: torch.dtype, index: int = 0) -> None:
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir() / "triton"))
        _start_cuda(index)
        gpu: Any = torch.cuda.get_device_properties(index)
        self.name: str = gpu.name
        capability = 10 * gpu.major + gpu.minor
        chip = Chip(
            capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin, driver_version()
        )
        self.kernels = TritonKernels(CURRENT_GPU, dtype, chip)

    def upload(self, values: Array, out: Tensor | None = None) -> Tensor:
        staged = torch.empty(values.shape, dtype=torch.from_numpy(values).dtype, pin_memory=True)
        staged.numpy()[...] = values
        if out is None:
            out = torch.empty(values.shape, dtype=staged.dtype, device=CURRENT_GPU)
        return out.copy_(staged, non_blocking=True)

    def download(self, *tensors: Tensor) -> Download:
        staged = [
            torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
            for tensor in tensors
        ]
        copied = torch.cuda.Event()
        copied.record()

        def wait() -> list[Array]:
            copied.synchronize()
            return [buffer.numpy() for buffer in staged]

        return wait

    def release_memory(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def capture(self, works: Sequence[Work]) -> list[Work]:
        """The graphs share their scratch memory, so the largest should come first."""
        pool = torch.cuda.graph_pool_handle()
        replays = list[Work]()
        for work in works:
            work()  # Compiling a kernel or connecting to a rank cannot happen during a capture.
            graph = torch.cuda.CUDAGraph()
            # By default, a CUDA call on any other thread, such as NCCL's own, would spoil the capture.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                work()
            replays.append(graph.replay)
        return replays


def driver_version() -> int:
    """The newest CUDA that the driver supports, as 12030 for 12.3."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _start_cuda(index: int) -> None:
    if torch.version.cuda is None:
        raise StartupError(
            f"torch {torch.__version__} was built without CUDA, so it cannot use a GPU. Only NVIDIA's are "
            f"supported, and docs/gpus.md says what to install; {_OR_CPU}"
        )
    try:
        torch.cuda.set_device(index)
        major, minor = torch.cuda.get_device_capability(index)
        if major < 8:
            raise StartupError(
                f"the GPU {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, "
                f"and the kernels need 8.0 (Ampere) or later; {_OR_CPU}"
            )
        torch.zeros(1, device=CURRENT_GPU)  # This fails if torch has no code for the GPU.
        torch.cuda.synchronize()
    except RuntimeError as error:
        raise StartupError(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use the GPU: "
            f"{' '.join(str(error).split())} (CUDA 13 needs driver 580 or later. For an older driver, "
            f"docs/gpus.md has the CUDA 12 install; {_OR_CPU})"
        ) from None
