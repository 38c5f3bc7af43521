"""Idefics3 and SmolVLM: an image is cut into square tiles, and shown once more whole."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import Module
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)

from seriatim.workers.protocol.images import BadImage, Grid, Options
from seriatim.workers.vision.family import VisionFamily, edges

_BORDER = "<fake_token_around_image>"


class Idefics(VisionFamily):
    """The image side of Idefics3 and SmolVLM."""

    marker = "<image>"
    option_names = ("do_image_splitting", "size")

    def _make_processor(self, settings: dict[str, Any]) -> Any:
        processor: Any = Idefics3ImageProcessorPil(**settings)
        self._side: int = processor.max_image_size["longest_edge"]
        patches = self._side // self._vision_config["patch_size"]
        self._per_tile: int = (patches // self.spec.shuffle) ** 2
        return processor

    def _own_options(self) -> Options:
        size = {"longest_edge": self._processor.size["longest_edge"]}
        return {"do_image_splitting": self._processor.do_image_splitting, "size": size}

    def _merge(self, given: Options, base: Options) -> Options:
        if not isinstance(splits := given.get("do_image_splitting", base["do_image_splitting"]), bool):
            raise BadImage("do_image_splitting must be true or false")
        return {
            "do_image_splitting": splits,
            "size": base["size"] | edges(given.get("size", {}), "longest_edge"),
        }

    def measure(self, height: int, width: int, options: Options) -> tuple[Grid, Callable[[], str]]:
        rows, columns = self._tiles(height, width, options)

        def spell() -> str:
            tokens = self.marker * self._per_tile
            lines = [
                "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(columns))
                for row in range(rows)
            ]
            return ("\n".join(lines) + "\n\n" if lines else "") + f"{_BORDER}<global-img>{tokens}{_BORDER}"

        return Grid(rows * columns + 1, self._per_tile), spell

    def _tiles(self, height: int, width: int, options: Options) -> tuple[int, int]:
        """The long side is stretched to whole tiles, the short one follows it, and is then stretched too."""
        if not options["do_image_splitting"]:
            return 0, 0
        height, width = get_resize_output_image_size(
            np.empty((0, height, width)), options["size"]["longest_edge"]
        )
        long = math.ceil(max(height, width) / self._side)
        ratio = width / height
        length = long * self._side
        short = math.ceil(int(length / ratio if width >= height else length * ratio) / self._side)
        if not short:
            raise BadImage("is too narrow for the model's image processor")
        return (0, 0) if long == 1 else (short, long) if width >= height else (long, short)

    def new_tower(self) -> dict[str, Module]:
        from transformers.models.idefics3 import Idefics3VisionConfig, modeling_idefics3

        config = Idefics3VisionConfig(**self._vision_config)
        text = SimpleNamespace(hidden_size=self.spec.width)
        sizes = SimpleNamespace(vision_config=config, text_config=text, scale_factor=self.spec.shuffle)
        return {
            "vision_model": modeling_idefics3.Idefics3VisionTransformer(config),
            "connector": modeling_idefics3.Idefics3Connector(sizes),
        }

    def encode(
        self, tower: Mapping[str, Module], image: Image, options: Options, place: Callable[[Any], Tensor]
    ) -> Tensor:
        """A tile at a time, so that memory does not grow with their number."""
        (tiles,) = self._processor([[image]], do_pad=False, **options)["pixel_values"]
        seen = (tower["vision_model"](place(tile)[None]).last_hidden_state for tile in tiles)
        return torch.cat([tower["connector"](states)[0] for states in seen])
