"""The Engine deployment: one copy of the model."""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray

from seriatim.cluster.checkpoint import open_checkpoint
from seriatim.cluster.engine.placement import idle_settings, machine_has_gpu, with_device
from seriatim.cluster.engine.request import EngineRequest
from seriatim.cluster.engine.scheduler import Scheduler
from seriatim.cluster.engine.step_loop import Outcome, StepLoop
from seriatim.cluster.engine.worker_group import WorkerGroup
from seriatim.cluster.log import logger
from seriatim.cluster.private_ray import keep_replica_on_loopback
from seriatim.cluster.settings import Settings, flag_of


@dataclass(frozen=True)
class EngineStatus:
    failure: str | None
    fingerprint: str
    num_running: int
    num_waiting: int
    num_used_blocks: int
    num_preemptions: int
    num_images_encoded: int


class Engine:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Serve awaits it.
        keep_replica_on_loopback()
        settings = with_device(settings, ray.cluster_resources(), machine_has_gpu())
        for name in idle_settings(settings):
            logger.warning("%s has no effect: the device is %s", flag_of(name), settings.device)
        config = (await asyncio.to_thread(open_checkpoint, settings)).config
        if config.expert_parallel and not config.spec.experts:
            logger.warning("--enable-expert-parallel has no effect: the model has no experts")
        self._workers = workers = WorkerGroup(config, settings)
        await workers.start()
        self._scheduler = Scheduler(
            config, workers.num_blocks, workers.fingerprint, settings.enable_prefix_caching
        )
        self._loop = StepLoop(self._scheduler, workers, settings)

    async def generate(self, request: EngineRequest, output: Any) -> Outcome:
        return await self._loop.generate(request, output)

    async def shut_down(self) -> int:
        return self._loop.refuse("the server is shutting down")

    async def status(self) -> EngineStatus:
        failure, scheduler = await self._loop.check(), self._scheduler
        return EngineStatus(
            failure=failure,
            fingerprint=self._workers.fingerprint,
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_used_blocks=scheduler.pool.num_blocks - scheduler.pool.num_free,
            num_preemptions=scheduler.num_preemptions,
            num_images_encoded=self._loop.images.num_encoded,
        )

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here. Its workers and their placement group go with it."""
        if failure := await self._loop.check():
            raise RuntimeError(failure)
