"""An engine's workers, which live and die together."""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Iterable
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from seriatim.cluster.log import logger
from seriatim.cluster.settings import Settings
from seriatim.workers.actor import Loaded, Worker
from seriatim.workers.config import WorkerConfig
from seriatim.workers.errors import StartupError
from seriatim.workers.plan import Plan, PlanResult

_WAIT_NOTICE_S = 20
# Gloo's own timeout must not fire before ours, nor while a slow rank is still starting.
_GLOO_GRACE_S = 300


class WorkerGroup:
    num_blocks: int
    fingerprint: str

    def __init__(self, config: WorkerConfig, settings: Settings) -> None:
        self._config, self._settings = config, settings
        size, cpus = settings.tensor_parallel_size, settings.cpus_per_worker
        self._placement = placement_group([{"CPU": cpus}] * size, strategy="PACK")
        actor: Any = ray.remote(Worker)
        self._workers = [
            actor.options(
                num_cpus=cpus, scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, rank)
            ).remote(config, rank, size)
            for rank in range(size)
        ]

    async def start(self) -> None:
        settings, placed = self._settings, asyncio.ensure_future(self._placement.ready())
        while not (await asyncio.wait([placed], timeout=_WAIT_NOTICE_S))[0]:
            logger.warning(
                "Waiting for Ray to find %d × %g CPUs", len(self._workers), settings.cpus_per_worker
            )
        nodes = await asyncio.gather(*(worker.node.remote() for worker in self._workers))
        cores = {node["NodeID"]: int(node["Resources"].get("CPU", 1)) for node in ray.nodes()}
        neighbours, timeout_s = Counter(nodes), settings.step_timeout_s + _GLOO_GRACE_S

        def load(worker: Any, node: str) -> Any:
            threads = settings.threads_per_worker or max(1, cores[node] // neighbours[node])
            return worker.load.remote(self._placement.id.hex(), threads, neighbours[node], timeout_s)

        logger.info("Loading weights and kernels. The first start on a machine compiles them, for about 30 s")
        loaded: list[Loaded] = await asyncio.gather(*map(load, self._workers, nodes))
        if len({rank.fingerprint for rank in loaded}) > 1:
            raise StartupError(
                "the workers' nodes differ in their weights, CPU architecture or compiler version"
            )
        self.fingerprint, self.num_blocks = loaded[0].fingerprint, min(rank.num_blocks for rank in loaded)
        await asyncio.gather(*(worker.allocate_cache.remote(self.num_blocks) for worker in self._workers))
        logger.info(
            "Loaded in %s: %d worker(s) of %d thread(s), with a KV cache of %s tokens",
            self._config.dtype,
            len(loaded),
            loaded[0].threads,
            f"{self.num_blocks * self._config.block_size:,}",
        )

    def execute(self, plan: Plan) -> Coroutine[Any, Any, PlanResult]:
        """Send the plan now. Its time limit starts when the result is awaited."""
        return self._first_answer([worker.execute.remote(plan) for worker in self._workers])

    async def ping(self) -> None:
        await self._first_answer([worker.node.remote() for worker in self._workers])

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)
        remove_placement_group(self._placement)

    async def _first_answer(self, calls: Iterable[Any]) -> Any:
        """Rank 0's answer, once every rank has given one."""
        try:
            async with asyncio.timeout(self._settings.step_timeout_s):
                return (await asyncio.gather(*calls))[0]
        except TimeoutError:
            raise TimeoutError(
                f"no answer within step_timeout_s, {self._settings.step_timeout_s:g} s"
            ) from None
