"""The Coordinator deployment.

An application has one only if it takes adapters, or a trainer may control it.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.control import coordinator
from seriatim.cluster.control.coordinator import in_turn, refused_update
from seriatim.cluster.protocol.errors import RequestError, brief, unavailable
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.serve_internals import keep_replica_on_loopback, without_access_log
from seriatim.workers.distributed.weight_receiver import JOIN_TIMEOUT_S, Announced, Rendezvous, WeightReceiver
from seriatim.workers.errors import StartupError


class Coordinator(coordinator.Coordinator):
    """A Serve replica whose store is Ray's, and which has an actor to receive a trainer's NCCL broadcasts."""

    async def __init__(self, settings: Settings, deployment_id: str) -> None:  # type: ignore[misc]
        """Serve awaits it."""
        keep_replica_on_loopback()
        without_access_log()
        logger.setLevel(settings.log_level.upper())
        try:
            super().__init__(settings, deployment_id, ray.put)
        except RequestError as error:
            raise StartupError(f"--lora-modules: {error}") from None
        self._receiver: Any = None
        self._buffer_bytes: int | None = None

    @in_turn
    async def join_trainer(self, rendezvous: Rendezvous, buffer_bytes: int | None) -> None:
        self._close_receiver()
        await self._members.until(lambda: self._members.engines, self._settings.failover_timeout_s)
        if (place := next((each.place for each in self._members.engines), None)) is None:
            raise unavailable("no engine is running")
        if place.gpu is None:
            raise RequestError(
                "NCCL needs a GPU, and this server runs on CPUs. Send the weights through /collective_rpc "
                "with reload_weights, or through the Python handle"
            )
        actor: Any = ray.remote(WeightReceiver)
        beside_engine = NodeAffinitySchedulingStrategy(place.node, soft=False)
        self._receiver = actor.options(num_cpus=0, scheduling_strategy=beside_engine).remote(place.gpu)
        self._buffer_bytes = buffer_bytes
        try:
            await asyncio.wait_for(self._receiver.join.remote(rendezvous), JOIN_TIMEOUT_S)
        except (RayError, TimeoutError) as error:
            self._close_receiver()
            raise RequestError(f"could not join the trainer's NCCL group ({brief(error)})") from None

    @in_turn
    async def leave_trainer(self) -> None:
        self._close_receiver()

    @in_turn
    async def receive_tensors(
        self, tensors: Sequence[Announced], buffer_bytes: int | None, source: int
    ) -> None:
        if self._receiver is None:
            self._fail(problem := "no trainer has joined; call init_weight_transfer_engine first")
            raise refused_update(problem)
        limit = self._settings.step_timeout_s
        parts = self._receiver.receive.remote(tensors, buffer_bytes or self._buffer_bytes, source)
        received = {}
        try:
            for tensor in tensors:
                described = await (await asyncio.wait_for(anext(parts), limit))
                received[tensor.name] = replace(described, data=await asyncio.wait_for(anext(parts), limit))
        except (RayError, TimeoutError, StopAsyncIteration) as error:
            self._close_receiver()
            late = f"no answer in step_timeout_s, {limit:g} s"
            cause = late if isinstance(error, TimeoutError) else brief(error)
            count = f"{len(received)} of {len(tensors)} tensors"
            self._fail(problem := f"the trainer's broadcast stopped after {count} ({cause})")
            raise refused_update(problem) from None
        await self._add(received, None)

    def _close_receiver(self) -> None:
        if self._receiver is not None:
            ray.kill(self._receiver)
            self._receiver = None
