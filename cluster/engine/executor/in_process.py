"""The executor for one rank in the engine's own process, with no Ray."""

import asyncio
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from seriatim.cluster.config.hashes import engine_fingerprint
from seriatim.cluster.engine.executor.base import Executor
from seriatim.workers.protocol.images import BadImage, ImageFile
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.worker import WorkerBase

if TYPE_CHECKING:
    from seriatim.workers.vision.tower import Tower


class Returned:
    """The replies of a call that has already run."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values

    def __await__(self) -> Generator[Any, None, list[Any]]:
        yield from asyncio.sleep(0).__await__()  # Or a busy engine would keep the event loop to itself.
        return self._values

    def result(self) -> list[Any]:
        return self._values


class InProcessExecutor(Executor):
    """Runs each call at once, on a runner that has its cache."""

    def __init__(self, runner: ModelRunner, tower: "Tower | None" = None) -> None:
        self.config = runner.config
        self.num_blocks = runner.num_blocks
        self.tower_identity = tower.identity if tower else None
        self.fingerprint = engine_fingerprint(runner.fingerprint, self.tower_identity)
        self._worker = WorkerBase(runner)
        self._tower = tower

    def collective_rpc(self, method: str, *arguments: Any) -> Returned:
        return Returned([getattr(self._worker, method)(*arguments)])

    def encode_image(self, image: ImageFile) -> None:
        """`load_image`, for a caller with no event loop."""
        if self._tower is None:
            raise BadImage("is an image, and this engine takes none", image.key)
        if not self._worker.has_image(image.key):
            self._worker.add_image(image.key, self._tower.encode(image))

    async def load_image(self, image: ImageFile) -> None:
        self.encode_image(image)

    async def pulse(self, wait_s: float) -> int:
        await asyncio.sleep(wait_s)
        return self._worker.runner.num_layers_run

    def close(self) -> None:
        self._worker.runner.release_cache()
