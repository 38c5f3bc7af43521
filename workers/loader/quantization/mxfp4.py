"""MXFP4 experts, as gpt-oss stores them: [experts, out, in / 32, 16 bytes], with a scale for 32 inputs."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch

from seriatim.kernels.matrices import MXFP4_GROUP, Encoding, Quantized
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.base import ExpertReader, QuantizationMethod, Shape
from seriatim.workers.loader.reader import Weights


@dataclass(frozen=True)
class Mxfp4(QuantizationMethod):
    """Four-bit floats with power-of-two scales. It has no options."""

    method: ClassVar[str] = "mxfp4"

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls()

    @property
    def bits_per_weight(self) -> float:
        return 4 + 8 / MXFP4_GROUP

    def check(self, spec: ModelSpec) -> None:
        if not (spec.experts and spec.experts.layout == "gpt-oss"):
            raise StartupError(f"mxfp4 weights are supported for gpt-oss only, not for {spec.architecture}")

    def open_experts(self, weights: Weights, name: str, count: int, shape: Shape) -> ExpertReader | None:
        if not weights.has(f"{name}_blocks"):
            return None
        width, depth = shape
        if depth % MXFP4_GROUP:
            raise StartupError(f"MXFP4 needs a multiple of {MXFP4_GROUP} inputs, and {name} has {depth}")
        groups = (count, width, depth // MXFP4_GROUP)
        blocks = weights.take(f"{name}_blocks", (*groups, MXFP4_GROUP // 2), torch.uint8)
        scales = weights.take(f"{name}_scales", groups, torch.uint8)

        def read(expert: int, rows: slice) -> Quantized:
            words = blocks[expert, rows].flatten(1).view(torch.int32)
            return Quantized(Encoding.MXFP4, words, scales[expert, rows], MXFP4_GROUP)

        return read
