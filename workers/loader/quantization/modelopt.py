"""FP8 and NVFP4 as NVIDIA's Model Optimizer exports them.

`weight` is E4M3, with its factors in `weight_scale`. Or it is bytes of two E2M1 codes, with an E4M3
`weight_scale` for 16 inputs and one more factor for the tensor, `weight_scale_2`.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch

from seriatim.kernels.matrices import NVFP4_GROUP, Matrix
from seriatim.workers.config.values import Config, flag, section
from seriatim.workers.loader.quantization import stored
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape, refuse
from seriatim.workers.loader.reader import Weights

_NVFP4_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
_FP8_ALGORITHMS = {"FP8": stored.PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": stored.PER_CHANNEL}
_BLOCK_ALGORITHMS = ("FP8_PB_WO", "FP8_BLOCK_SCALES")


def _fp8_block(config: Config) -> stored.Block | None:
    """Of one algorithm's options. NVFP4 has none."""
    algorithm = str(config.get("quant_algo")).upper()
    is_nvfp4 = algorithm in _NVFP4_ALGORITHMS
    is_blocked = algorithm in _BLOCK_ALGORITHMS
    size = config.get("group_size", NVFP4_GROUP if is_nvfp4 else 128)
    unsupported = {
        "quant_algo": not (is_nvfp4 or is_blocked or algorithm in _FP8_ALGORITHMS),
        "group_size": size != NVFP4_GROUP if is_nvfp4 else is_blocked and not stored.is_block([size, size]),
        "pre_quant_scale": flag(config, "pre_quant_scale"),
        "has_zero_point": flag(config, "has_zero_point"),
    }
    refuse("ModelOpt", config, unsupported)
    return stored.Block(size, size) if is_blocked else _FP8_ALGORITHMS.get(algorithm)


@dataclass(frozen=True)
class ModelOpt(QuantizationMethod):
    """One algorithm or several. A layer's tensors tell which of them it has."""

    method: ClassVar[str] = "modelopt"
    tensors: ClassVar[tuple[str, ...]] = ("weight_scale", "weight_scale_2")
    unused_tensors: ClassVar[tuple[str, ...]] = stored.ACTIVATION_TENSORS

    fp8_blocks: tuple[stored.Block, ...]
    has_nvfp4: bool

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """hf_quant_config.json nests the options. With no algorithm, only the cache was quantised."""
        config = section(config, "quantization") or config
        layers = section(config, "quantized_layers")
        algorithms = [config] if "quant_algo" in config else []
        if layers and str(config.get("quant_algo")).upper() == "MIXED_PRECISION":
            algorithms = [section(layers, name) for name in sorted(layers)]
        blocks = dict.fromkeys(map(_fp8_block, algorithms))
        return cls(tuple(block for block in blocks if block), None in blocks)

    @property
    def bits_per_weight(self) -> float:
        return 4.5 if self.has_nvfp4 else 8 if self.fp8_blocks else 16

    def read_linear(self, weights: Weights, name: str, shape: Shape, rows: range) -> Matrix | None:
        found = stored.stored_type(weights, f"{name}.weight")
        if found == stored.FP8 and self.fp8_blocks:
            return stored.read_fp8(weights, name, shape, rows, "weight_scale", self.fp8_blocks)
        if found == torch.uint8 and self.has_nvfp4:
            factors = stored.read_grid(weights, f"{name}.weight_scale_2", shape, rows, stored.PER_TENSOR)
            return stored.read_nvfp4(weights, name, shape, rows, "weight", factors)
        return None
