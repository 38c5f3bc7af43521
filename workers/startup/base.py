"""Bringing one rank up on its device, in the three steps between which the ranks wait for each other."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore

from seriatim.kernels.warm_up import warm_up, warm_up_weights
from seriatim.workers.config.cache_size import Room, count_blocks
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Device
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import Gloo, SingleRank
from seriatim.workers.distributed.nccl import Nccl
from seriatim.workers.loader.reader import Weights
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.host_memory import free_memory, trim_heap
from seriatim.workers.startup.warmup import Warmup


@dataclass(frozen=True)
class Group:
    """How a rank finds the others: a torch store that all can reach, and the address to listen on."""

    rank: int
    size: int
    store: Any
    host: str
    timeout_s: float

    def split(self, num_stages: int) -> tuple["Group", "Group"]:
        """The ranks of this one's stage, and the ranks that have its place in each stage."""
        if num_stages == 1:
            return self, replace(self, rank=0, size=1)
        each = self.size // num_stages
        stage, place = divmod(self.rank, each)
        return (
            replace(self, rank=place, size=each, store=PrefixStore(f"stage {stage}", self.store)),
            replace(self, rank=stage, size=num_stages, store=PrefixStore(f"place {place}", self.store)),
        )

    def over_gloo(self) -> Gloo:
        return Gloo(self.rank, self.size, self.store, self.host, self.timeout_s)

    def over_nccl(self, device: Device) -> Nccl:
        return Nccl(self.rank, self.size, self.store, self.host, device)


class Startup(ABC):
    """One rank's start on one kind of device.

    Making one loads the model. Then come `count_blocks`, and `allocate_cache` with the ranks' least.
    """

    runner: ModelRunner
    description: str

    def __init__(self) -> None:
        self.warnings: list[str] = []  # For the engine's log.

    @abstractmethod
    def count_blocks(self) -> int:
        """Compile the kernels, and find how many KV blocks this rank has room for."""

    @abstractmethod
    def count_cached_kernels(self) -> int:
        """Those on disk, which any process of this node may have compiled. Another thread may ask."""

    def allocate_cache(self, num_blocks: int) -> None:
        trim_heap()
        self.runner.allocate_cache(
            num_blocks, max_length=self.runner.config.fitted_to(num_blocks).max_model_len
        )


class CpuStartup(Startup):
    """A rank's start on CPUs. `neighbours` counts the ranks on this node, this one included."""

    def __init__(
        self,
        config: WorkerConfig,
        group: Group,
        threads: int,
        neighbours: int,
        weights: Weights | None = None,
    ) -> None:
        from seriatim.kernels.cpu.choice import choose_kernels  # A GPU worker need not load Numba.

        super().__init__()
        communicator, stages = (
            each.over_gloo() if each.size > 1 else SingleRank() for each in group.split(config.num_stages)
        )
        kernels, warning = choose_kernels(threads, config.matrix_instructions and config.dtype == "bfloat16")
        self.warnings += [warning] if warning else []
        torch.set_num_threads(kernels.threads)  # They share a pool, which is rebuilt if its size changes.
        self.runner = ModelRunner(config, Host(kernels), communicator, weights, stages)
        self._neighbours = neighbours
        self.description = f"{kernels.threads} CPU thread(s)"
        if instructions := kernels.identity().get("instructions"):
            self.description += f" and {instructions}"

    def count_cached_kernels(self) -> int:
        from seriatim.kernels.cpu.jit import code_dir

        return len(list(code_dir().rglob("*.nbc")))

    def count_blocks(self) -> int:
        from seriatim.kernels.cpu.jit import compile_lock

        config = self.runner.config
        room = Room(free_memory() // self._neighbours)
        num_blocks = count_blocks(config, self.runner.model.footprint, room)
        with compile_lock():
            warm_up(
                self.runner.device.kernels, getattr(torch, config.dtype), getattr(torch, config.cache_dtype)
            )
            warm_up_weights(
                self.runner.device.kernels, self.runner.model.linears, self.runner.model.expert_stacks
            )
        self._warm_up_layers()
        return num_blocks

    def _warm_up_layers(self) -> None:
        """One token meets the kernels that only some models have.

        Every rank takes it, so none holds the lock.
        """
        Warmup(self.runner, max_tokens=1).compute_once()
