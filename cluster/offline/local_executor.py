"""Brings one rank up in this process, as the Worker actor and the Ray executor do between them."""

import asyncio
import math
import os
from collections import deque
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.executor.in_process import InProcessExecutor, Returned
from seriatim.cluster.engine.executor.placement import machine_has_gpu
from seriatim.cluster.runtime.log import logger
from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.images import BadImage
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, SchedulerOutput
from seriatim.workers.startup.base import CpuStartup, Group, Startup

_TURNS_BEFORE_A_PLAN = 6  # Of the event loop: enough for a chunk to reach its request, and a request us.
_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def count_own_cores() -> int:
    """Those that this process may use, within a container's limit."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # With no limit, the quota is "max".
        quota, period = map(int, _CPU_LIMIT.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def with_own_device(settings: Settings) -> Settings:
    """The same settings, with `auto` decided by what torch finds."""
    if settings.device == "cpu":
        return settings
    if not torch.cuda.device_count() and (settings.device == "cuda" or machine_has_gpu()):
        raise StartupError(
            "torch finds no GPU. If this machine has one, check nvidia-smi and that torch was built for "
            "CUDA; the device cpu runs without it"
        )
    return settings.model_copy(update={"device": "cuda" if torch.cuda.device_count() else "cpu"})


class LocalExecutor(InProcessExecutor):
    """One rank on the event loop's own thread, which has to be the one that makes it.

    A plan runs when the engine waits for its result, and not when it is sent. So the engine can time it, and
    the last plan's tokens are dealt with first.
    """

    def __init__(self, settings: Settings) -> None:
        config = open_checkpoint(settings).config
        logger.info("Loading weights and kernels. The first start on a machine also compiles the kernels")
        tower = None
        if config.spec.vision and settings.max_images:
            from seriatim.workers.vision.tower import Tower  # It loads transformers' models.

            tower = Tower(config)
            if config.device == "cuda":  # So that a large image's memory is not given to the cache.
                try:
                    tower.warm_up(settings.mm_processor_kwargs)
                except BadImage as error:
                    raise StartupError(f"mm_processor_kwargs: {error}") from None
        alone = Group(0, 1, None, "127.0.0.1", settings.step_timeout_s)
        startup: Startup
        if config.device == "cuda":
            from seriatim.workers.startup.gpu import GpuStartup  # A CPU need not have Triton.

            startup = GpuStartup(config, alone)
        else:
            startup = CpuStartup(config, alone, settings.threads_per_worker or count_own_cores(), 1)
        num_blocks = startup.count_blocks()
        startup.allocate_cache(num_blocks)
        super().__init__(startup.runner, tower)
        self.config = self.config.fitted_to(num_blocks)
        self._unrun: deque[tuple[SchedulerOutput | None, Future[ModelRunnerOutput | None]]] = deque()
        for warning in startup.warnings:
            logger.warning("%s", warning)
        logger.info(
            "Loaded in %s, in this process, with %s, and a KV cache of %s tokens",
            config.dtype,
            startup.description,
            f"{self.config.tokens_in(num_blocks):,}",
        )

    def execute(self, plan: SchedulerOutput | None) -> Coroutine[Any, Any, ModelRunnerOutput | None]:
        self._unrun.append((plan, result := Future[ModelRunnerOutput | None]()))
        return self._wait_for(result)

    async def ping(self) -> None:
        """A rank that was stuck would have stopped the event loop too."""

    def collective_rpc(self, method: str, *arguments: Any) -> Returned:
        while self._unrun:  # Calls run in order, or a plan could find its grammar dropped.
            self._run_oldest()
        return super().collective_rpc(method, *arguments)

    async def _wait_for(self, result: Future[ModelRunnerOutput | None]) -> ModelRunnerOutput | None:
        for _ in range(_TURNS_BEFORE_A_PLAN):
            await asyncio.sleep(0)
        while not result.done():
            self._run_oldest()
        return result.result()

    def _run_oldest(self) -> None:
        plan, result = self._unrun.popleft()
        try:
            result.set_result(self._worker.execute(plan))
        except Exception as error:
            result.set_exception(error)
