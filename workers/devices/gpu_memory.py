"""Keeping a worker within its share of a GPU's memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from seriatim.workers.config.cache_size import Room, gibibytes
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.errors import StartupError

# Left free however high the utilization: the driver grows a little on its own.
_MARGIN_BYTES = 512 << 20
# Torch's allocator rounds a large tensor up to this, and opens segments of ten times as much for others.
_GRANULE_BYTES = 2 << 20
# What CUDA is taken to hold outside torch on a shared GPU, where a neighbour would spoil the measurement.
_SHARED_CONTEXT_BYTES = 1 << 30


class GpuBudget:
    """A worker's share of its GPU's memory. Make it before anything is put on the GPU."""

    def __init__(self, config: WorkerConfig) -> None:
        self._free_at_start, total = torch.cuda.mem_get_info()
        self.total_bytes: int = total
        num_tensors = len(config.spec.cache_layout.tensors)
        self._rounding = (2 * num_tensors + 10) * _GRANULE_BYTES  # Of the cache's tensors.
        self._shared = config.gpus_per_worker < 1
        # As in vLLM, a cache whose size is given takes no notice of the utilization.
        automatic = config.num_blocks is None and config.kv_cache_bytes is None
        self._fraction = config.gpus_per_worker * (config.gpu_memory_utilization if automatic else 1)
        self._bytes = int(self._fraction * total)
        flags = [f"--gpu-memory-utilization {config.gpu_memory_utilization:g}"] if automatic else []
        flags += [f"--gpus-per-worker {config.gpus_per_worker:g}"] if self._shared else []
        self._figures = f"The GPU has {gibibytes(total)}, and {gibibytes(self._free_at_start)} was free"
        if flags:
            self._figures += f". With {' and '.join(flags)}, a worker may use {gibibytes(self._bytes)}"
        self._raise = ", ".join([*(flag.split()[0] for flag in flags), "--tensor-parallel-size"])

    @contextmanager
    def enforced(self, what: str) -> Iterator[None]:
        """Refuse `what` if it outgrows the budget, before it can take a neighbour's memory."""
        torch.cuda.set_per_process_memory_fraction(float(self._fraction))
        try:
            yield
        except torch.OutOfMemoryError:
            raise StartupError(
                f"the GPU's memory cannot hold {what}. {self._figures}. Raise one of {self._raise}, "
                "or lower --max-num-seqs or --max-num-batched-tokens"
            ) from None
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def start_profile(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def room_for_cache(self, trial_cache_bytes: int) -> Room:
        """What the profiled passes leave. They ran with a cache of that size, which the real one replaces."""
        torch.cuda.synchronize()
        free = torch.cuda.mem_get_info()[0]
        held = torch.cuda.memory_reserved()
        needed = torch.cuda.max_memory_reserved() - trial_cache_bytes
        outside = _SHARED_CONTEXT_BYTES if self._shared else max(0, self._free_at_start - free - held)
        room = min(self._bytes - needed - outside, free + held - needed - _MARGIN_BYTES) - self._rounding
        figures = f"{self._figures}. The model and its largest step take {gibibytes(needed + outside)}"
        return Room(max(0, room), figures, f"one of {self._raise}")
