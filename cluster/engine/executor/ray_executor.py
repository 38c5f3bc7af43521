"""An engine's workers, which live and die together."""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from seriatim.cluster.config.hashes import engine_fingerprint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.executor.image_encoder import EncoderClient
from seriatim.cluster.engine.executor.placement import NODE_LABEL, has_room, replicas_per_node, worker_bundle
from seriatim.cluster.runtime.log import logger
from seriatim.workers.actor import PULSE_GROUP, Loaded, Place, Prepared, Worker
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.grammar import CompiledGrammar
from seriatim.workers.protocol.images import BadImage, ImageFile
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, SchedulerOutput

_WAIT_NOTICE_S = 20
_GRAMMAR_POLL_S = 0.01
_OWN_NODE_WAIT_S = 3
PROGRESS_S = 8


class RayExecutor:
    """Once it has started, `config` has the limits that the workers' devices settled."""

    num_blocks: int
    fingerprint: str
    _encoder: EncoderClient | None = None

    def __init__(self, config: WorkerConfig, settings: Settings) -> None:
        self.config, self._settings, self.device = config, settings, config.device
        self.embedding_bytes = 4 * config.spec.hidden_size
        self._bundle = worker_bundle(settings)

    async def _reserve(self) -> PlacementGroup:
        """On the engine's own node if they fit there, so that the loss of one node takes fewer replicas."""
        bundles = [self._bundle] * self._settings.tensor_parallel_size
        here = {NODE_LABEL: ray.get_runtime_context().get_node_id()}
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        if len(nodes) > 1 and has_room(nodes.get(here[NODE_LABEL], {}), self._settings, len(bundles)):
            placement: PlacementGroup = placement_group(
                bundles, "PACK", bundle_label_selector=[here] * len(bundles)
            )
            if await asyncio.to_thread(placement.wait, _OWN_NODE_WAIT_S):
                return placement
            remove_placement_group(placement)
        placement = placement_group(bundles, "PACK")
        placed = asyncio.ensure_future(placement.ready())
        while not (await asyncio.wait([placed], timeout=_WAIT_NOTICE_S))[0]:
            logger.warning("Waiting for Ray to find %d × %s", len(bundles), self._bundle)
        return placement

    async def start(self) -> None:
        self._placement, size = await self._reserve(), self._settings.tensor_parallel_size
        remote: Any = ray.remote
        actor = remote(concurrency_groups={PULSE_GROUP: 1})(Worker)
        self._workers = [
            actor.options(
                num_cpus=self._bundle["CPU"],
                num_gpus=self._bundle.get("GPU"),
                allow_out_of_order_execution=False,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, rank),
            ).remote(self.config, rank, size, self._settings.step_timeout_s)
            for rank in range(size)
        ]
        logger.info("Loading weights and kernels. The first start on a machine also compiles the kernels")
        reporting = asyncio.create_task(self._report_progress())
        try:
            await self._bring_up()
        finally:
            reporting.cancel()

    async def _report_progress(self) -> None:
        started = time.monotonic()
        with suppress(RayError):  # The start itself says why a worker is gone.
            while True:
                await asyncio.sleep(PROGRESS_S)
                stage = await self._workers[0].progress.options(concurrency_group=PULSE_GROUP).remote()
                logger.info("%s (%.0f s)", stage, time.monotonic() - started)

    async def _bring_up(self) -> None:
        places: list[Place] = await asyncio.gather(*(worker.place.remote() for worker in self._workers))
        if self.config.spec.vision and self._settings.max_images:
            beside_rank_0 = PlacementGroupSchedulingStrategy(self._placement, 0)
            self._encoder = EncoderClient(self.config, self._settings, places[0].gpu, beside_rank_0)
            if self.device == "cuda":  # Or the worker would take the tower's memory for part of its own.
                await self._encoder.identity()
        loaded = await self._load(places)
        if len({rank.fingerprint for rank in loaded}) > 1:
            raise StartupError(
                "the workers' nodes differ in their weights, CPU architecture, GPU generation or compiler"
            )
        tower = await self._encoder.identity() if self._encoder else None
        prepared: list[Prepared] = await asyncio.gather(
            *(worker.prepare.remote() for worker in self._workers)
        )
        for warning in dict.fromkeys(warning for rank in prepared for warning in rank.warnings):
            logger.warning("%s", warning)
        if len({rank.fingerprint for rank in prepared}) > 1:
            raise StartupError("the workers' kernels took different fallbacks, so their bits may differ")
        self.fingerprint = engine_fingerprint(prepared[0].fingerprint, tower)
        self.num_blocks = min(rank.num_blocks for rank in prepared)
        self._settle_limits(loaded[0].max_num_batched_tokens)
        await asyncio.gather(*(worker.allocate_cache.remote(self.num_blocks) for worker in self._workers))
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

    async def _load(self, places: list[Place]) -> list[Loaded]:
        if self.device == "cuda" and len(set(places)) < len(places):
            logger.warning("Ranks share a GPU, so they talk through the host, slowly and with no CUDA graphs")
        cores = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
        ranks = Counter(place.node for place in places)
        replicas = replicas_per_node(self._settings, sum(map(bool, cores.values())), len(ranks))

        def load(worker: Any, place: Place) -> Any:
            neighbours = ranks[place.node] * replicas
            threads = self._settings.threads_per_worker or max(1, int(cores[place.node]) // neighbours)
            return worker.load.remote(self._placement.id.hex(), places, threads, neighbours)

        return list(await asyncio.gather(*map(load, self._workers, places)))

    def execute(self, plan: SchedulerOutput | None) -> Coroutine[Any, Any, ModelRunnerOutput | None]:
        """Call `ModelRunner.execute` on every rank now."""
        return self._first_answer([worker.execute.remote(plan) for worker in self._workers])

    async def load_grammar(self, compiled: CompiledGrammar) -> None:
        """A worker loads it beside its steps, and its calls run in turn, so it has to be asked again."""
        shared = ray.put(compiled)
        await asyncio.gather(*(worker.add_grammar.remote(shared) for worker in self._workers))
        while True:
            if all(
                await asyncio.gather(*(worker.has_grammar.remote(compiled.key) for worker in self._workers))
            ):
                return
            await asyncio.sleep(_GRAMMAR_POLL_S)

    def drop_grammars(self, keys: Sequence[str]) -> None:
        for worker in self._workers:
            worker.drop_grammars.remote(keys)

    async def load_image(self, image: ImageFile) -> None:
        """A worker's calls run in turn, so any later plan finds the embeddings there."""
        if self._encoder is None:
            raise BadImage("is an image, and this engine takes none", image.key)
        embeddings = await self._encoder.encode(image)
        for worker in self._workers:
            worker.add_image.remote(image.key, embeddings)

    def drop_images(self, keys: Sequence[str]) -> None:
        for worker in self._workers:
            worker.drop_images.remote(keys)

    async def pulse(self, wait_s: float) -> int:
        if self._encoder and self._encoder.loss:
            raise self._encoder.loss
        methods = (worker.pulse.options(concurrency_group=PULSE_GROUP) for worker in self._workers)
        return sum(await asyncio.gather(*(method.remote(wait_s) for method in methods)))

    async def ping(self) -> None:
        await self._first_answer([worker.place.remote() for worker in self._workers])

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)
        if self._encoder:
            self._encoder.close()
        remove_placement_group(self._placement)

    async def _first_answer(self, calls: Iterable[Any]) -> Any:
        """Rank 0's answer, once every rank has given one."""
        return (await asyncio.gather(*calls))[0]
