"""One copy of the model as an ingress sees it, once its workers have started."""

from collections import deque
from dataclasses import asdict
from itertools import islice
from typing import Any

from seriatim.cluster.client.routing.prefixes import PrefixHashes
from seriatim.cluster.config.hashes import config_hash_of
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.core import EngineCore
from seriatim.cluster.engine.executor.ray_executor import RayExecutor
from seriatim.cluster.engine.scheduler.scheduler import Scheduler
from seriatim.cluster.protocol.outcome import EngineStatus, Outcome, QueueFull, RetryableFailure
from seriatim.cluster.protocol.request import EngineRequest
from seriatim.workers.config.worker import WorkerConfig

_PROMPTS_KEPT = 1024


class EngineService:
    """Make it outside any request."""

    def __init__(self, name: str, config: WorkerConfig, workers: RayExecutor, settings: Settings) -> None:
        self._name, self._workers, self._max_queued = name, workers, settings.max_queued_seqs
        self._config_hash, caching = config_hash_of(config, settings), settings.enable_prefix_caching
        self._max_model_len = config.max_model_len
        self._cache_tokens = config.tokens_in(workers.num_blocks) if caching else 0
        self._scheduler = Scheduler(config, workers.num_blocks, workers.fingerprint, caching)
        self._loop = EngineCore(self._scheduler, workers, settings)
        # Of the latest prompts, so that every ingress learns what the others have sent here.
        self._prefixes: deque[PrefixHashes] = deque(maxlen=_PROMPTS_KEPT)
        self._num_prompts = self._num_resumed = 0

    async def generate(
        self, request: EngineRequest, prefix_hashes: PrefixHashes, output: Any, *, replica: str
    ) -> Outcome:
        """`replica` is whom the caller means. Serve brings the call elsewhere if that one has just gone."""
        if replica != self._name:
            return RetryableFailure("the engine has left", "declined")
        is_crowded = not request.is_resumed and self._loop.count_waiting() >= self._max_queued
        if is_crowded and self._loop.count_ahead_of(request) >= self._max_queued:
            return QueueFull()
        self._prefixes.append(prefix_hashes)
        self._num_prompts += 1
        self._num_resumed += any(choice.num_records for choice in request.choices)
        return await self._loop.generate(request, output)

    async def status(self, num_prompts: int | None = None, *, replica: str | None = None) -> EngineStatus:
        """`num_prompts` is that of the caller's last status."""
        scheduler = self._scheduler
        num_new = 0 if num_prompts is None else max(0, self._num_prompts - num_prompts)
        return EngineStatus(
            name=self._name,
            failure=self._loop.failure,
            config_hash=self._config_hash,
            fingerprint=self._workers.fingerprint,
            max_model_len=self._max_model_len,
            num_running=len(scheduler.running),
            num_waiting=self._loop.count_waiting(),
            num_blocks=scheduler.pool.num_blocks,
            num_used_blocks=scheduler.pool.num_blocks - scheduler.pool.num_free,
            num_preemptions=scheduler.num_preemptions,
            num_images_encoded=self._loop.images.num_encoded,
            num_resumed=self._num_resumed,
            cache_tokens=self._cache_tokens,
            num_prompts=self._num_prompts,
            prefixes=tuple(islice(reversed(self._prefixes), num_new))[::-1],
            **asdict(scheduler.draft_counts),
        )

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here. Its workers and their placement group go with it."""
        if self._loop.failure:
            raise RuntimeError(self._loop.failure)
