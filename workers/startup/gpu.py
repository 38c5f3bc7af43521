"""Brings one rank up on a GPU: its communicator, its kernels and their tiles, and its share of the memory."""

import math
import os
from dataclasses import replace
from pathlib import Path

import torch

from seriatim.workers.config.cache_size import count_blocks, gibibytes
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.gpu_memory import GpuBudget
from seriatim.workers.distributed.collectives import Communicator, SingleRank, ThroughHost, gather_ints
from seriatim.workers.distributed.peer_memory import PeerMemory, PeerMemoryUnusable
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.reader import WeightReader, Weights
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.base import Group, Startup
from seriatim.workers.startup.tuning.agreement import keep_agreeing_tiles
from seriatim.workers.startup.tuning.tuner import tune
from seriatim.workers.startup.warmup import Warmup

# From Hopper on, a GPU with this much memory takes longer steps by default, as in vLLM.
_LARGE_GPU_BYTES = 70 << 30
LARGE_GPU_BATCHED_TOKENS = 8192


class GpuStartup(Startup):
    """A rank's start on a GPU. `crowded` says that some ranks share a GPU, which NCCL refuses."""

    def __init__(
        self,
        config: WorkerConfig,
        group: Group,
        index: int = 0,
        crowded: bool = False,
        weights: Weights | None = None,
    ) -> None:
        super().__init__()
        dtype: torch.dtype = getattr(torch, config.dtype)
        self.gpu = Gpu(dtype, index)
        self._budget = GpuBudget(config)
        own, across = group.split(config.num_stages)
        communicator = self._connect(config, own, crowded)
        stages = self._connect(replace(config, peer_gathers=False), across, crowded)
        if config.auto_batched_tokens:
            share_bytes = self._budget.total_bytes * config.gpus_per_worker
            is_large = self.gpu.kernels.chip.capability >= 90 and share_bytes >= _LARGE_GPU_BYTES
            is_large = bool(gather_ints(communicator, self.gpu, [is_large]).all())
            if gather_ints(stages, self.gpu, [is_large]).all() if stages.size > 1 else is_large:
                config = replace(config, max_num_batched_tokens=LARGE_GPU_BATCHED_TOKENS)
        weights = weights or WeightReader(config.source.weight_files(), dtype)
        share = math.ceil(weights.num_bytes / group.size)
        with self._budget.enforced(f"a worker's weights, about {gibibytes(share)}, and its buffers"):
            self.runner = ModelRunner(config, self.gpu, communicator, weights, stages)
        self.description = f"{self.gpu.name} and {self.runner.num_graphs} CUDA graph(s)"
        if isinstance(communicator, PeerMemory):
            self.description += ", gathering through peer memory"

    def _connect(self, config: WorkerConfig, group: Group, crowded: bool) -> Communicator:
        if group.size == 1:
            return SingleRank()
        if crowded:
            return ThroughHost(group.over_gloo(), self.gpu)
        nccl = group.over_nccl(self.gpu)
        try:
            with nccl.watched(group.timeout_s):
                return PeerMemory(nccl, self.gpu, group.host) if config.peer_gathers else nccl
        except PeerMemoryUnusable as reason:
            self.warnings.append(f"Gathers go through NCCL, and not through peer memory: {reason}")
            return nccl

    def count_cached_kernels(self) -> int:
        return len(list(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin")))

    def count_blocks(self) -> int:
        config = self.runner.config
        footprint = self.runner.model.footprint
        warmup = Warmup(self.runner)
        with self._budget.enforced("the model with its largest step"):
            self.settle_kernels(warmup)
        room = self._budget.room_for_cache(footprint.total(config, warmup.num_blocks) + footprint.block_bytes)
        self.runner.release_cache()
        torch.cuda.empty_cache()
        return count_blocks(config, footprint, room)

    def settle_kernels(self, warmup: Warmup) -> None:
        """Compile them, and narrow them until a token has the same bits in every step."""
        self._compile(warmup)
        while finding := self._warm_up(warmup):
            self._fall_back(finding)

    def _compile(self, warmup: Warmup) -> None:
        """It also shows the kernels which matmuls the model has."""
        with self.gpu.kernels.compiling():
            warmup.launch_everything()
        self.runner.release_cache()

    def _warm_up(self, warmup: Warmup) -> str | None:
        """Settle the tiles, and run every size of step. Returns what gave different bits, on any rank."""
        self.warnings += keep_agreeing_tiles(self.gpu, self.runner)
        self.warnings += tune(self.gpu)
        self._compile(warmup)
        self._budget.start_profile()
        finding = warmup.run()
        if self._on_any_rank(finding is not None):
            self.runner.release_cache()
            return finding or "a step on another rank"
        return None

    def _on_any_rank(self, is_so: bool) -> bool:
        is_so = bool(gather_ints(self.runner.communicator, self.gpu, [is_so]).any())
        return (
            bool(gather_ints(self.runner.stages, self.gpu, [is_so]).any())
            if self.runner.stages.size > 1
            else is_so
        )

    def _fall_back(self, finding: str) -> None:
        """For a difference that no kernel showed alone, take away one likely cause after another."""
        kernels = self.gpu.kernels
        problem = f"this GPU gave a token different bits in {finding}"
        if self._on_any_rank(kernels.uses_pdl):  # Drivers may differ.
            kernels.uses_pdl = False
            self.warnings.append(f"Falling back to plain launches: {problem}")
        elif kernels.may_use_newer_mma:
            kernels.hold_to_mma_sync()
            self.warnings.append(f"Falling back to mma.sync: {problem}")
        elif not kernels.tiles.is_single:
            kernels.tiles.keep_one_each()
            self.warnings.append(f"Falling back to one tile for each kernel, which is slow: {problem}")
        else:
            raise StartupError(
                f"{problem}, even with one tile for each kernel, so the same request would not give the same "
                f"bytes. Please report it with the output of `seriatim check-gpu`, and {kernels.identity()}"
            )

    def allocate_cache(self, num_blocks: int) -> None:
        with self._budget.enforced(f"a KV cache of {num_blocks} blocks beside the model"):
            super().allocate_cache(num_blocks)
