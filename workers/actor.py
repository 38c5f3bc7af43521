"""The Worker actor: a thin shell round a Runner."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil
import ray

from seriatim.workers.cache_size import count_blocks
from seriatim.workers.config import WorkerConfig
from seriatim.workers.plan import Plan, PlanResult

if TYPE_CHECKING:
    from seriatim.workers.collectives import Rendezvous
    from seriatim.workers.runner import Runner

# OpenMP threads spin between kernels. This bridges that gap, and then gives the core back to the ingress.
_SPIN_COUNT = "20000"


@dataclass(frozen=True)
class Loaded:
    fingerprint: str
    num_blocks: int
    threads: int


class Worker:
    """Ray keeps its calls in order because it is synchronous, single-threaded and has one caller.

    torch and the kernels are imported inside the methods, so that the engine can name this class
    without loading them, and so that OpenMP starts with the settings made here.
    """

    _runner: "Runner"
    _rendezvous: "Rendezvous"

    def __init__(self, config: WorkerConfig, rank: int, size: int) -> None:
        self._config, self._rank, self._size = config, rank, size
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def open_rendezvous(self) -> tuple[str, int]:
        from seriatim.workers.collectives import Rendezvous

        self._rendezvous = Rendezvous(ray.util.get_node_ip_address())
        return self._rendezvous.address

    def load(
        self, rendezvous: tuple[str, int] | None, threads: int, neighbours: int, timeout_s: float
    ) -> Loaded:
        """`neighbours` counts the ranks on this node, this one included."""
        import torch

        from seriatim.kernels.cpu.backend import CpuKernels
        from seriatim.kernels.cpu.jit import compile_lock
        from seriatim.kernels.warm_up import warm_up
        from seriatim.workers.collectives import Communicator, Gloo, SingleRank
        from seriatim.workers.runner import Runner

        communicator: Communicator = SingleRank()
        if rendezvous is not None:
            communicator = Gloo(self._rank, self._size, ray.util.get_node_ip_address(), rendezvous, timeout_s)
        kernels = CpuKernels(threads)
        torch.set_num_threads(kernels.threads)  # They share a pool, which is rebuilt if its size changes.
        self._runner = Runner(self._config, kernels, communicator)
        free_bytes = psutil.virtual_memory().available // neighbours
        num_blocks = count_blocks(self._config, self._runner.num_kv_heads, free_bytes)
        with compile_lock():
            warm_up(kernels, getattr(torch, self._config.dtype))
        return Loaded(self._runner.fingerprint, num_blocks, kernels.threads)

    def allocate_cache(self, num_blocks: int) -> None:
        self._runner.allocate_cache(num_blocks)

    def execute(self, plan: Plan) -> PlanResult | None:
        """Every rank reaches the same result, so only rank 0 sends it."""
        result = self._runner.execute(plan)
        return result if self._rank == 0 else None
