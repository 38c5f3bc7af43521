"""Bringing one rank up on its device, in the three steps between which the ranks wait for each other."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from seriatim.kernels.warm_up import warm_up, warm_up_weights
from seriatim.workers.cache_size import Room, block_bytes, count_blocks, gibibytes
from seriatim.workers.collectives import Communicator, Gloo, SingleRank, ThroughHost
from seriatim.workers.config import WorkerConfig
from seriatim.workers.devices.gpu_memory import GpuBudget
from seriatim.workers.devices.host import Host
from seriatim.workers.memory import free_memory, trim_heap
from seriatim.workers.nccl import Nccl
from seriatim.workers.rehearsal import Rehearsal
from seriatim.workers.runner import Runner
from seriatim.workers.weights.reader import WeightReader, Weights


@dataclass(frozen=True)
class Group:
    """How a rank finds the others: a torch store that all can reach, and the address to listen on."""

    rank: int
    size: int
    store: Any
    host: str
    timeout_s: float

    def over_gloo(self) -> Gloo:
        return Gloo(self.rank, self.size, self.store, self.host, self.timeout_s)

    def over_nccl(self) -> Nccl:
        return Nccl(self.rank, self.size, self.store, self.host, self.timeout_s)


class Startup(ABC):
    """Making one loads the model. Then come `count_blocks`, and `allocate_cache` with the ranks' least."""

    runner: Runner
    description: str

    @abstractmethod
    def count_blocks(self) -> int:
        """Compile the kernels, and find how many KV blocks this rank has room for."""

    def allocate_cache(self, num_blocks: int) -> None:
        trim_heap()
        self.runner.allocate_cache(num_blocks)


class CpuStartup(Startup):
    """`neighbours` counts the ranks on this node, this one included."""

    def __init__(self, config: WorkerConfig, group: Group, threads: int, neighbours: int) -> None:
        from seriatim.kernels.cpu.backend import CpuKernels  # A GPU worker need not load Numba.

        communicator = group.over_gloo() if group.size > 1 else SingleRank()
        kernels = CpuKernels(threads)
        torch.set_num_threads(kernels.threads)  # They share a pool, which is rebuilt if its size changes.
        self.runner, self._neighbours = Runner(config, Host(kernels), communicator), neighbours
        self.description = f"{kernels.threads} CPU thread(s)"

    def count_blocks(self) -> int:
        from seriatim.kernels.cpu.jit import compile_lock

        config, room = self.runner.config, Room(free_memory() // self._neighbours)
        num_blocks = count_blocks(config, self.runner.num_kv_heads, room)
        with compile_lock():
            warm_up(self.runner.device.kernels, getattr(torch, config.dtype))
            warm_up_weights(self.runner.device.kernels, *self.runner.parameters.linears())
        return num_blocks


class GpuStartup(Startup):
    """`crowded` says that some ranks share a GPU, which NCCL refuses."""

    def __init__(
        self,
        config: WorkerConfig,
        group: Group,
        index: int = 0,
        crowded: bool = False,
        weights: Weights | None = None,
    ) -> None:
        from seriatim.workers.devices.gpu import Gpu  # A CPU worker need not have Triton.

        dtype: torch.dtype = getattr(torch, config.dtype)
        gpu, self._budget = Gpu(dtype, index), GpuBudget(config)
        communicator: Communicator = SingleRank()
        if group.size > 1 and crowded:
            communicator = ThroughHost(group.over_gloo(), gpu)
        elif group.size > 1:
            communicator = group.over_nccl()
        weights = weights or WeightReader(config.source.weight_files(), dtype)
        share = math.ceil(weights.num_bytes / group.size)
        with self._budget.enforced(f"a worker's weights, about {gibibytes(share)}, and its buffers"):
            self.runner = Runner(config, gpu, communicator, weights)
        self.description = f"{gpu.name} and {self.runner.num_graphs} CUDA graph(s)"

    def count_blocks(self) -> int:
        config, kv_heads, rehearsal = self.runner.config, self.runner.num_kv_heads, Rehearsal(self.runner)
        self._budget.start_profile()
        with self._budget.enforced("the model with its largest step"):
            rehearsal.run()
        room = self._budget.room_for_cache((rehearsal.num_blocks + 1) * block_bytes(config, kv_heads))
        self.runner.release_cache()
        torch.cuda.empty_cache()
        return count_blocks(config, kv_heads, room)

    def allocate_cache(self, num_blocks: int) -> None:
        with self._budget.enforced(f"a KV cache of {num_blocks} blocks beside the model"):
            super().allocate_cache(num_blocks)
