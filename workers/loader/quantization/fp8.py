"""FP8 as `quant_method: fp8` has it, from DeepSeek, Qwen, Mistral, transformers and AutoFP8.

`weight` is E4M3. Its factors are `weight_scale` or `weight_scale_inv`, and both are multiplied by.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

from seriatim.kernels.matrices import Matrix
from seriatim.workers.config.values import Config
from seriatim.workers.loader.quantization import stored
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape, refuse
from seriatim.workers.loader.reader import Weights


@dataclass(frozen=True)
class Fp8(QuantizationMethod):
    """Eight-bit floats, with a scale for each tensor, output or block."""

    method: ClassVar[str] = "fp8"
    tensors: ClassVar[tuple[str, ...]] = ("weight_scale", "weight_scale_inv")
    unused_tensors: ClassVar[tuple[str, ...]] = stored.ACTIVATION_TENSORS

    block: stored.Block | None

    @classmethod
    def from_config(cls, config: Config) -> Self:
        block = config.get("weight_block_size")
        unsupported = {
            "fmt": config.get("fmt", "e4m3") != "e4m3",
            "weight_block_size": block is not None and not stored.is_block(block),
            "activation_scheme": config.get("activation_scheme", "dynamic") not in ("dynamic", "static"),
            "scale_fmt": config.get("scale_fmt", "float") not in ("float", "ue8m0"),
            "expert_dtype": config.get("expert_dtype", "fp8") != "fp8",
            "store_dtype": config.get("store_dtype", "fp8") != "fp8",
        }
        refuse("FP8", config, unsupported)
        return cls(stored.Block(*block) if block else None)

    @property
    def bits_per_weight(self) -> float:
        return 8 + (32 / self.block.inputs if self.block and self.block.inputs else 0)

    def read_linear(self, weights: Weights, name: str, shape: Shape, rows: range) -> Matrix | None:
        if stored.stored_type(weights, f"{name}.weight") != stored.FP8:
            return None
        scale = "weight_scale" if weights.has(f"{name}.weight_scale") else "weight_scale_inv"
        blocks = [self.block] if self.block else [stored.PER_TENSOR, stored.PER_CHANNEL]
        return stored.read_fp8(weights, name, shape, rows, scale, blocks)
