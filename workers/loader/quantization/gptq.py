"""GPTQ tensors, of 4 or 8 bits.

qweight is [in * bits / 32, out], with several inputs in a word, and qzeros is [groups, out * bits / 32], with
several outputs. In both the first is in the lowest bits. scales is [groups, out], and g_idx has each input's
group.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from seriatim.kernels.matrices import Encoding, Matrix, Quantized, int4_scales, int8_scales, unpack_codes
from seriatim.workers.config.values import Config, flag, section, size
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape, refuse
from seriatim.workers.loader.quantization.stored import sorted_by_group, with_an_order
from seriatim.workers.loader.reader import Weights

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class Gptq(QuantizationMethod):
    """Integers, with a scale and a zero point for each group of inputs."""

    method: ClassVar[str] = "gptq"
    tensors: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "scales", "g_idx")

    group_size: int | None  # None makes one group of all the inputs.
    desc_act: bool
    symmetric: bool
    lowered_zeros: bool  # The first format stores each zero point less one, and gptq_v2 stores it as it is.
    bits: int = 4

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config = {"group_size": 128, **config}
        key = "checkpoint_format" if "checkpoint_format" in config else "format"
        group_size = None if config["group_size"] == -1 else size(config, "group_size")
        unsupported = {
            "bits": config.get("bits") not in (4, 8),
            key: config.get(key, "gptq") not in ("gptq", "gptq_v2"),
            "is_marlin_format": flag(config, "is_marlin_format"),
            "pack_dtype": config.get("pack_dtype", "int32") != "int32",
            "group_size": bool(group_size and group_size % 8),
            # A pattern that starts with "-:" only leaves layers as they were, which their tensors' names
            # show.
            "dynamic": any(not pattern.startswith("-:") for pattern in section(config, "dynamic")),
            "rotation": "rotation" in config,
            "adapter": "adapter" in config,
        }
        refuse("GPTQ", config, unsupported)
        is_lowered = config.get(key) != "gptq_v2"
        return cls(
            group_size, flag(config, "desc_act"), flag(config, "sym"), is_lowered, size(config, "bits")
        )

    @property
    def bits_per_weight(self) -> float:
        return self.bits + (32 / self.group_size if self.group_size else 0)

    def read_linear(self, weights: Weights, name: str, shape: Shape, rows: range) -> Matrix | None:
        if not weights.has(f"{name}.qweight"):
            return None
        width, depth = shape
        per_word = 32 // self.bits
        if width % per_word or depth % per_word:
            raise StartupError(
                f"GPTQ needs sizes that are multiples of {per_word}, and {name} has shape {shape}"
            )
        group_size = self.group_size or depth
        own = slice(rows.start, rows.stop)
        groups = -(-depth // group_size)
        words = weights.take(f"{name}.qweight", (depth // per_word, width), torch.int32)[:, own].T
        scales = weights.take(f"{name}.scales", (groups, width), torch.float32)[:, own].T
        zeros = self._zero_points(weights, name, (groups, width), rows).T
        if self.bits == 4:
            matrix = Quantized(Encoding.GPTQ_INT4, words, int4_scales(scales, zeros), group_size)
        else:
            signed = words.flatten().view(torch.uint8).view(len(rows), depth) ^ 128
            encoding = Encoding.INT8 if self.symmetric else Encoding.ASYMMETRIC_INT8
            scales = scales if self.symmetric else int8_scales(scales, zeros - 128)
            matrix = Quantized(encoding, signed, scales, group_size)
        has_order = self.desc_act or weights.has(f"{name}.g_idx")
        return sorted_by_group(matrix, weights, f"{name}.g_idx") if has_order else matrix

    def _zero_points(self, weights: Weights, name: str, shape: Shape, rows: range) -> Tensor:
        """Those columns of [groups, out]."""
        per_word = 32 // self.bits
        first, skipped = divmod(rows.start, per_word)
        stored = weights.take(f"{name}.qzeros", (shape[0], shape[1] // per_word), torch.int32)
        packed = stored[:, first : -(-rows.stop // per_word)]
        if self.lowered_zeros:
            # GPTQModel lowers a whole word at once, so a zero point of 0 borrows from its neighbour. This
            # repays it.
            packed = packed + _ONE_IN_EACH_CODE[self.bits]
        zeros = unpack_codes(packed, self.bits)[:, skipped:][:, : len(rows)]
        middle = 1 << self.bits - 1
        if self.symmetric and not zeros.is_meta and (zeros != middle).any():
            raise StartupError(
                f"the quantization_config says sym, but the zero points of {name} are not all {middle}. "
                "Its sym or its checkpoint_format (gptq or gptq_v2) is wrong"
            )
        return zeros

    def as_expert(self, matrix: Matrix) -> Matrix:
        return with_an_order(matrix) if self.desc_act else matrix
