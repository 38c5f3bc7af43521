"""The Engine deployment: one copy of the model."""

import asyncio
from dataclasses import astuple
from typing import Any

import ray
from ray import serve

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings, flag_of
from seriatim.cluster.control.follower import Follower, calling
from seriatim.cluster.engine.control import follow
from seriatim.cluster.engine.core import EngineCore
from seriatim.cluster.engine.executor.placement import (
    count_cores,
    idle_settings,
    machine_has_gpu,
    with_device,
)
from seriatim.cluster.engine.executor.ray_executor import RayExecutor
from seriatim.cluster.protocol.state import Place
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.serve_internals import keep_replica_on_loopback, without_access_log
from seriatim.workers.garbage import collect_rarely


class Engine(EngineCore):
    """An engine as a Serve replica, whose workers are Ray actors."""

    async def __init__(self, settings: Settings, coordinator: Any, deployment_id: str) -> None:  # type: ignore[misc]
        """Serve awaits it."""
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
        name = serve.get_replica_context().replica_tag
        follower = None
        weights = None
        if settings.is_controlled:
            follower = Follower(calling(coordinator), deployment_id, name, settings.health_timeout_s)
            weights = (await follower.peek()).weights
        await workers.start(weights.content if weights else None)
        collect_rarely()
        super().__init__(name, workers, settings, count_cores())
        if follower:
            await follow(self, workers, follower, weights, Place(*astuple(workers.first_place)))
