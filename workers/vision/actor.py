"""The ImageEncoder actor: a thin shell round a Tower, in a process of its own so that it stalls no step."""

import os
from typing import Any

import ray

from seriatim.workers.config import WorkerConfig
from seriatim.workers.vision.images import BadImage, ImageFile


class ImageEncoder:
    """`gpu` is that of the worker which it stands beside. It reserves none of its own from Ray."""

    def __init__(self, config: WorkerConfig, gpu: str | None) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu or ""
        from seriatim.workers.vision.tower import Tower

        self._tower = Tower(config)

    def identity(self) -> str:
        return self._tower.identity

    @ray.method(num_returns=2)
    def encode(self, image: ImageFile) -> tuple[str | None, Any]:
        """Any fault of the image, and its embeddings, which then go to the workers and not to the caller."""
        try:
            return None, self._tower.encode(image)
        except BadImage as error:
            return str(error), None
