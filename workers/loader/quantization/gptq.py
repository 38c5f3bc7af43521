"""GPTQ Int4 tensors.

qweight is [in / 8, out], with eight inputs in a word, and qzeros is [groups, out / 8], with eight outputs.
In both the first is in the lowest bits. scales is [groups, out], and g_idx has each input's group.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from seriatim.kernels.matrices import CODES_PER_WORD, FourBit, Matrix, int4_scales, unpack_codes
from seriatim.workers.config.values import Config, flag, section, size
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape
from seriatim.workers.loader.reader import Weights

_SYMMETRIC_ZERO = 8
_SHUFFLED_AT_ONCE = 1 << 15  # Words, which take eight times the room meanwhile.


@dataclass(frozen=True)
class Gptq(QuantizationMethod):
    """Four-bit integers, with a scale and a zero point for each group of inputs."""

    method: ClassVar[str] = "gptq"
    tensors: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "scales", "g_idx")

    group_size: int | None  # None makes one group of all the inputs.
    desc_act: bool
    symmetric: bool
    lowered_zeros: bool  # The first format stores each zero point less one, and gptq_v2 stores it as it is.

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config = {"group_size": 128, **config}
        key = "checkpoint_format" if "checkpoint_format" in config else "format"
        group_size = None if config["group_size"] == -1 else size(config, "group_size")
        unsupported = {
            "bits": config.get("bits") != 4,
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
        for name, found in unsupported.items():
            if found:
                raise StartupError(f"GPTQ weights with {name}={config.get(name)!r} are not supported")
        return cls(group_size, flag(config, "desc_act"), flag(config, "sym"), config.get(key) != "gptq_v2")

    def read_linear(self, weights: Weights, name: str, shape: Shape, rows: range) -> Matrix | None:
        return _read(weights, self, name, shape, rows) if weights.has(f"{name}.qweight") else None

    def as_expert(self, matrix: Matrix) -> Matrix:
        """With desc_act, one whose inputs happen to be in order needs an order too, as the others have."""
        if self.desc_act and isinstance(matrix, FourBit) and matrix.order is None:
            return replace(matrix, order=torch.arange(matrix.shape[1], dtype=torch.int32))
        return matrix


def _read(weights: Weights, gptq: Gptq, name: str, shape: Shape, rows: range) -> FourBit:
    width, depth = shape
    if width % CODES_PER_WORD or depth % CODES_PER_WORD:
        raise StartupError(f"GPTQ needs sizes that are multiples of 8, and {name} has shape {shape}")
    group_size = gptq.group_size or depth
    own = slice(rows.start, rows.stop)
    groups = -(-depth // group_size)
    words = weights.take(f"{name}.qweight", (depth // CODES_PER_WORD, width), torch.int32)[:, own].T
    scales = weights.take(f"{name}.scales", (groups, width), torch.float32)[:, own]

    first, skipped = divmod(rows.start, CODES_PER_WORD)
    stored = weights.take(f"{name}.qzeros", (groups, width // CODES_PER_WORD), torch.int32)
    packed = stored[:, first : -(-rows.stop // CODES_PER_WORD)]
    # GPTQModel lowers a whole word at once, so a zero point of 0 borrows from its neighbour. This repays it.
    zeros = unpack_codes(packed + 0x11111111 if gptq.lowered_zeros else packed)[:, skipped:][:, : len(rows)]
    if gptq.symmetric and (zeros != _SYMMETRIC_ZERO).any():
        raise StartupError(
            f"the quantization_config says sym, but the zero points of {name} are not all {_SYMMETRIC_ZERO}. "
            "Its sym or its checkpoint_format (gptq or gptq_v2) is wrong"
        )
    order = (
        _order(weights, name, depth, group_size) if gptq.desc_act or weights.has(f"{name}.g_idx") else None
    )
    words = words if order is None else _shuffled(words, order)
    return FourBit(words, int4_scales(scales, zeros).T, group_size, order)


def _order(weights: Weights, name: str, depth: int, group_size: int) -> Tensor | None:
    """The inputs sorted by group, unless they are already."""
    stored = weights.take(f"{name}.g_idx", (depth,), torch.int32)[:].cpu()
    plain = torch.arange(depth)
    groups, order = stored.sort(stable=True)
    if (groups != plain // group_size).any():
        raise StartupError(f"the tensor {name}.g_idx does not put {group_size} inputs in each group")
    return None if torch.equal(order, plain) else order.int()


def _shuffled(words: Tensor, order: Tensor) -> Tensor:
    shuffled = torch.zeros(words.shape, dtype=torch.int32)
    step = max(1, _SHUFFLED_AT_ONCE // words.shape[1])
    for source, target in zip(words.split(step), shuffled.split(step), strict=True):
        codes = unpack_codes(source)[:, order]
        for place in range(CODES_PER_WORD):
            target.bitwise_or_(codes[:, place::CODES_PER_WORD] << 4 * place)
    return shuffled
