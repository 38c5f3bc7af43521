"""The Worker actor: a thin shell round a Runner."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import ray

from seriatim.workers.cache_size import count_blocks
from seriatim.workers.config import WorkerConfig
from seriatim.workers.memory import free_memory
from seriatim.workers.plan import Plan, PlanResult

if TYPE_CHECKING:
    from seriatim.workers.runner import Runner


@dataclass(frozen=True)
class Loaded:
    fingerprint: str
    num_blocks: int
    threads: int


class Worker:
    """Ray keeps its calls in order because it is synchronous, single-threaded and has one caller.

    torch and the kernels are imported inside the methods, so that the engine can name this class
    without loading them.
    """

    _runner: "Runner"

    def __init__(self, config: WorkerConfig, rank: int, size: int) -> None:
        self._config, self._rank, self._size = config, rank, size

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def load(self, group: str, threads: int, neighbours: int, timeout_s: float) -> Loaded:
        """`group` is unique to these ranks. `neighbours` counts those on this node, this one included."""
        import torch

        from seriatim.kernels.cpu.backend import CpuKernels
        from seriatim.kernels.cpu.jit import compile_lock
        from seriatim.kernels.warm_up import warm_up
        from seriatim.workers.collectives import Communicator, Gloo, SingleRank
        from seriatim.workers.rendezvous import RayStore
        from seriatim.workers.runner import Runner

        communicator: Communicator = SingleRank()
        if self._size > 1:
            store, host = RayStore(group, timeout_s), ray.util.get_node_ip_address()
            communicator = Gloo(self._rank, self._size, store, host, timeout_s)
            communicator.all_gather(torch.zeros(1), torch.zeros(self._size, 1))  # Now every rank has joined.
            store.clear()
        kernels = CpuKernels(threads)
        torch.set_num_threads(kernels.threads)  # They share a pool, which is rebuilt if its size changes.
        self._runner = Runner(self._config, kernels, communicator)
        free_bytes = free_memory() // neighbours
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
