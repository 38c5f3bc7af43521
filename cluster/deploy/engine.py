"""The Engine deployment: one copy of the model."""

import asyncio

import ray
from ray import serve

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings, flag_of
from seriatim.cluster.engine.core import EngineCore
from seriatim.cluster.engine.executor.placement import (
    count_cores,
    idle_settings,
    machine_has_gpu,
    with_device,
)
from seriatim.cluster.engine.executor.ray_executor import RayExecutor
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.serve_internals import keep_replica_on_loopback, without_access_log
from seriatim.workers.garbage import collect_rarely


class Engine(EngineCore):
    """An engine as a Serve replica, whose workers are Ray actors."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Serve awaits it.
        keep_replica_on_loopback()
        without_access_log()
        logger.setLevel(settings.log_level.upper())
        settings = with_device(settings, ray.cluster_resources(), machine_has_gpu())
        for name in idle_settings(settings):
            logger.warning("%s has no effect: the device is %s", flag_of(name), settings.device)
        config = (await asyncio.to_thread(open_checkpoint, settings)).config
        if config.expert_parallel and not config.spec.experts:
            logger.warning("--enable-expert-parallel has no effect: the model has no experts")
        workers = RayExecutor(config, settings)
        await workers.start()
        collect_rarely()
        super().__init__(serve.get_replica_context().replica_tag, workers, settings, count_cores())
