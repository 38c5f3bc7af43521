"""The ImageEncoder actor: a thin shell round a Tower, in a process of its own so that it stalls no step."""

import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.images import BadImage, ImageFile, Options


def _yield_to_steps() -> None:
    """This thread, and those that it starts, run only when a core is free.

    `CoreSharing` frees them in turn.
    """
    with contextlib.suppress(OSError):  # Some sandboxes refuse it.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


class ImageEncoder:
    """The actor that runs an engine's vision tower.

    `gpu` is that of the worker which it stands beside. It reserves none of its own from Ray.
    """

    def __init__(self, config: WorkerConfig, gpu: str | None, options: Options) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu or ""
        from seriatim.workers.vision.tower import Tower, reserve_gpu_memory

        self._tower = Tower(config)
        self._latest = 0
        self._thread = ThreadPoolExecutor(1, "tower", None if gpu else _yield_to_steps)
        if gpu:
            self._thread.submit(reserve_gpu_memory, self._tower, options).result()

    async def identity(self) -> str:
        return self._tower.identity

    @ray.method(num_returns=2)
    async def encode(self, image: ImageFile, number: int) -> tuple[str | None, Any]:
        """Any fault of the image, and its embeddings, which then go to the workers and not to the caller.

        A call with a higher number ends this one, whose answer nobody waits for any more.
        """
        from seriatim.workers.vision.tower import GivenUp

        self._latest = max(self._latest, number)
        work = self._thread.submit(self._tower.encode, image, lambda: number == self._latest)
        try:
            return None, await asyncio.wrap_future(work)
        except (BadImage, GivenUp) as error:
            return str(error), None
