"""Qwen's vision models: an image keeps its shape, and each square of merged patches is one embedding."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import Module
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from seriatim.workers.protocol.images import BadImage, Grid, Options
from seriatim.workers.vision.decoding import MAX_PIXELS
from seriatim.workers.vision.family import VisionFamily, edges, whole_number

_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Both are areas, despite the names.
_MAX_ASPECT_RATIO = 200
# The processor's sizes, with the tower's name and default for each.
_SHARED_SIZES = {
    "patch_size": ("patch_size", 14),
    "merge_size": ("spatial_merge_size", 2),
    "temporal_patch_size": ("temporal_patch_size", 2),
}


class Qwen(VisionFamily):
    """The image side of Qwen2.5-VL."""

    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    option_names = (*_EDGES, "size")

    def _make_processor(self, settings: dict[str, Any]) -> Any:
        processor: Any = Qwen2VLImageProcessorPil(**settings)
        for name, (theirs, default) in _SHARED_SIZES.items():
            if getattr(processor, name) != self._vision_config.get(theirs, default):
                raise ValueError(f"its {name} is not the {theirs} of the model's vision_config")
        return processor

    def _own_options(self) -> Options:
        return {"size": {edge: self._processor.size[edge] for edge in _EDGES.values()}}

    def _merge(self, given: Options, base: Options) -> Options:
        size = base["size"] | edges(given.get("size", {}), *_EDGES.values())
        size |= {edge: whole_number(name, given[name]) for name, edge in _EDGES.items() if name in given}
        if size["shortest_edge"] > size["longest_edge"]:
            raise BadImage(
                f"min_pixels, {size['shortest_edge']}, is more than max_pixels, {size['longest_edge']}"
            )
        return {"size": size}

    def measure(self, height: int, width: int, options: Options) -> tuple[Grid, Callable[[], str]]:
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise BadImage(
                f"is {width} × {height}, and no side may be over {_MAX_ASPECT_RATIO} times the other"
            )
        side = self._processor.patch_size * self._processor.merge_size
        height, width = smart_resize(height, width, side, *map(options["size"].get, _EDGES.values()))
        if height * width > MAX_PIXELS:
            raise BadImage(f"would be resized to more than the limit of {MAX_PIXELS} pixels")
        grid = Grid(height // side, width // side)
        return grid, lambda: "<|image_pad|>" * grid.size

    def new_tower(self) -> dict[str, Module]:
        from transformers.models.qwen2_5_vl import Qwen2_5_VLVisionConfig, modeling_qwen2_5_vl

        config = Qwen2_5_VLVisionConfig(**self._vision_config)
        return {"visual": modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel(config)}

    def encode(
        self, tower: Mapping[str, Module], image: Image, options: Options, place: Callable[[Any], Tensor]
    ) -> Tensor:
        inputs = self._processor(image, **options)
        output = tower["visual"](place(inputs["pixel_values"]), place(inputs["image_grid_thw"]))
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


class Qwen3(Qwen):
    """Qwen3-VL's. Three more of the tower's layers give features, which follow each embedding."""

    def new_tower(self) -> dict[str, Module]:
        from transformers.models.qwen3_vl import Qwen3VLVisionConfig, modeling_qwen3_vl

        return {"visual": modeling_qwen3_vl.Qwen3VLVisionModel(Qwen3VLVisionConfig(**self._vision_config))}


class Qwen35(Qwen):
    """Qwen3.5's, which has no such features."""

    def new_tower(self) -> dict[str, Module]:
        from transformers.models.qwen3_5 import Qwen3_5VisionConfig, modeling_qwen3_5

        return {"visual": modeling_qwen3_5.Qwen3_5VisionModel(Qwen3_5VisionConfig(**self._vision_config))}
