"""The executor whose workers are Ray actors."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Generator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from seriatim.cluster.config.hashes import engine_fingerprint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.executor.base import Executor
from seriatim.cluster.engine.executor.image_encoder import EncoderClient
from seriatim.cluster.engine.executor.placement import NODE_LABEL, has_room, replicas_per_node, worker_bundle
from seriatim.cluster.runtime.local_calls import Caller
from seriatim.cluster.runtime.log import logger
from seriatim.workers import channel
from seriatim.workers.actor import PULSE_GROUP, Loaded, Place, Prepared, Worker
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.images import BadImage, ImageFile

_WAIT_NOTICE_S = 20
_OWN_NODE_WAIT_S = 3
PROGRESS_S = 8
_IDLE_PULSES = 3
_MIN_PLAN_THROUGH_RAY_S = 0.02


class _RayReplies:
    def __init__(self, answers: list[Any]) -> None:
        self._answers = answers

    def __await__(self) -> Generator[Any, None, list[Any]]:
        if len(self._answers) == 1:  # A gather would cost every step a turn of the event loop.
            return [(yield from self._answers[0].__await__())]
        return (yield from asyncio.gather(*self._answers).__await__())


class RayExecutor(Executor):
    """One Worker actor for each rank, in a placement group.

    They live and die together. Await `start` first.
    """

    _encoder: EncoderClient | None = None

    def __init__(self, config: WorkerConfig, settings: Settings) -> None:
        self.config = config
        self._settings = settings
        self._bundle = worker_bundle(settings)
        self._last_pulse = 0
        self._idle_pulses = 0
        self._callers: dict[Any, Caller] = {}  # By worker.

    async def _reserve(self) -> PlacementGroup:
        """On the engine's own node if they fit there, so that the loss of one node takes fewer replicas."""
        here = {NODE_LABEL: ray.get_runtime_context().get_node_id()}
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        settings = self._settings
        # A stage's ranks gather four times a layer, so they share a bundle if any node can hold them.
        degree = settings.tensor_parallel_size
        is_staged = settings.pipeline_parallel_size > 1 and any(
            has_room(each, settings, degree) for each in nodes.values()
        )
        self._ranks_per_bundle = degree if is_staged else 1
        bundle = {name: amount * self._ranks_per_bundle for name, amount in self._bundle.items()}
        bundles = [bundle] * (settings.workers_per_engine // self._ranks_per_bundle)
        if len(nodes) > 1 and has_room(
            nodes.get(here[NODE_LABEL], {}), settings, settings.workers_per_engine
        ):
            placement: PlacementGroup = placement_group(
                bundles, "PACK", bundle_label_selector=[here] * len(bundles)
            )
            if await asyncio.to_thread(placement.wait, _OWN_NODE_WAIT_S):
                return placement
            remove_placement_group(placement)
        placement = placement_group(bundles, "PACK")
        placed = asyncio.ensure_future(placement.ready())
        while not (await asyncio.wait([placed], timeout=_WAIT_NOTICE_S))[0]:
            logger.warning("Waiting for Ray to find %d × %s", len(bundles), bundle)
        return placement

    async def start(self, weights: Any = None) -> None:
        """With `weights`, a reference to a `WeightSet`, those are loaded in place of the checkpoint's."""
        self._placement = await self._reserve()
        size = self._settings.workers_per_engine
        remote: Any = ray.remote
        actor = remote(concurrency_groups={PULSE_GROUP: 1})(Worker)
        self._workers = [
            actor.options(
                num_cpus=self._bundle["CPU"],
                num_gpus=self._bundle.get("GPU"),
                allow_out_of_order_execution=False,
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    self._placement, rank // self._ranks_per_bundle
                ),
            ).remote(self.config, rank, size, self._settings.step_timeout_s)
            for rank in range(size)
        ]
        logger.info("Loading weights and kernels. The first start on a machine also compiles the kernels")
        reporting = asyncio.create_task(self._report_progress())
        try:
            await self._bring_up(weights)
            await self._open_channels()
        finally:
            reporting.cancel()

    async def _report_progress(self) -> None:
        started = time.monotonic()
        with suppress(RayError):  # The start itself says why a worker is gone.
            while True:
                await asyncio.sleep(PROGRESS_S)
                stage = await self._workers[0].progress.options(concurrency_group=PULSE_GROUP).remote()
                logger.info("%s (%.0f s)", stage, time.monotonic() - started)

    async def _bring_up(self, weights: Any) -> None:
        places: list[Place] = await self.collective_rpc("place")
        self.first_place = places[0]
        if self.config.spec.vision and self._settings.max_images:
            beside_rank_0 = PlacementGroupSchedulingStrategy(self._placement, 0)
            self._encoder = EncoderClient(self.config, self._settings, places[0].gpu, beside_rank_0)
            # Or the worker would take the tower's memory for part of its own.
            if self.config.device == "cuda":
                await self._encoder.identity()
        loaded = await self._load(places, weights)
        if len({rank.fingerprint for rank in loaded}) > 1:
            raise StartupError(
                "the workers' nodes differ in their weights, CPU, GPU generation or compiler. "
                "--cpu-instructions portable makes all x86-64 CPUs alike"
            )
        self.tower_identity = await self._encoder.identity() if self._encoder else None
        prepared: list[Prepared] = await self.collective_rpc("prepare")
        for warning in dict.fromkeys(warning for rank in prepared for warning in rank.warnings):
            logger.warning("%s", warning)
        if len({rank.fingerprint for rank in prepared}) > 1:
            raise StartupError("the workers' kernels took different fallbacks, so their bits may differ")
        self.fingerprint = engine_fingerprint(prepared[0].fingerprint, self.tower_identity)
        self.num_blocks = min(rank.num_blocks for rank in prepared)
        self._settle_limits(loaded[0].max_num_batched_tokens)
        await self.collective_rpc("allocate_cache", self.num_blocks)
        logger.info(
            "Loaded in %s: %d worker(s), each with %s, and a KV cache of %s tokens",
            self.config.dtype,
            len(loaded),
            loaded[0].description,
            f"{self.config.tokens_in(self.num_blocks):,}",
        )

    def _settle_limits(self, max_num_batched_tokens: int) -> None:
        wanted = self.config.max_model_len
        self.config = replace(self.config, max_num_batched_tokens=max_num_batched_tokens).fitted_to(
            self.num_blocks
        )
        if self.config.max_model_len < wanted:
            logger.warning(
                "--max-model-len auto: the KV cache holds a sequence of %s tokens, of the model's %s",
                f"{self.config.max_model_len:,}",
                f"{wanted:,}",
            )

    async def _load(self, places: list[Place], weights: Any) -> list[Loaded]:
        if self.config.device == "cuda" and len(set(places)) < len(places):
            logger.warning("Ranks share a GPU, so they talk through the host, slowly and with no CUDA graphs")
        cores = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
        ranks = Counter(place.node for place in places)
        replicas = replicas_per_node(self._settings, sum(map(bool, cores.values())), len(ranks))

        def load(worker: Any, place: Place) -> Any:
            neighbours = ranks[place.node] * replicas
            threads = self._settings.threads_per_worker or max(1, int(cores[place.node]) // neighbours)
            return worker.load.remote(self._placement.id.hex(), places, threads, neighbours, weights)

        return list(await asyncio.gather(*map(load, self._workers, places)))

    async def _open_channels(self) -> None:
        """To the workers that are on this node."""
        for worker, address in zip(self._workers, await self.collective_rpc("listen"), strict=True):
            if connection := channel.connect(address):
                self._callers[worker] = Caller(connection)
                worker.serve_channel.remote()
        if len(self._callers) < len(self._workers):
            self.min_plan_s = _MIN_PLAN_THROUGH_RAY_S

    def collective_rpc(self, method: str, *arguments: Any) -> Awaitable[list[Any]]:
        return _RayReplies([self._call(worker, method, arguments) for worker in self._workers])

    def _call(self, worker: Any, method: str, arguments: tuple[Any, ...]) -> Any:
        """Only Ray can deliver a reference to an object. The worker leaves its channel for such a call."""
        if (caller := self._callers.get(worker)) is None:
            return getattr(worker, method).remote(*arguments)
        if not any(isinstance(each, ray.ObjectRef) for each in arguments):
            return caller.call(method, *arguments)
        caller.send(None)
        answer = getattr(worker, method).remote(*arguments)
        worker.serve_channel.remote()
        return answer

    async def load_image(self, image: ImageFile) -> None:
        if self._encoder is None:
            raise BadImage("is an image, and this engine takes none", image.key)
        self.collective_rpc("share_cores", 1)
        try:
            self.collective_rpc("add_image", image.key, await self._encoder.encode(image))
        finally:
            self.collective_rpc("share_cores", -1)

    async def pulse(self, wait_s: float) -> int:
        if self._encoder and self._encoder.loss:
            raise self._encoder.loss
        methods = (worker.pulse.options(concurrency_group=PULSE_GROUP) for worker in self._workers)
        count: int = sum(await asyncio.gather(*(method.remote(wait_s) for method in methods)))
        self._idle_pulses = self._idle_pulses + 1 if count == self._last_pulse else 0
        self._last_pulse = count
        if self._idle_pulses == _IDLE_PULSES:  # After the first time it does nothing.
            self.collective_rpc("import_grammar_engines")
        return count

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)
        if self._encoder:
            self._encoder.close()
        remove_placement_group(self._placement)
