"""AWQ tensors, in AutoAWQ's GEMM layout.

qweight is [in, out / 8] and qzeros [groups, out / 8], with eight outputs in a word: the even ones in its low
half, and the odd ones in its high half. scales is [groups, out]. The scaling of activations that gives the
method its name is already in the weights and the norms.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from seriatim.kernels.matrices import CODES_PER_WORD, Encoding, Matrix, Quantized, int4_scales
from seriatim.workers.config.values import Config, flag, size
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape, refuse
from seriatim.workers.loader.reader import Weights

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # Of each output in its word.
_INPUTS_AT_ONCE = 512


def _by_output(words: Tensor) -> Tensor:
    """From [n, out / 8] words to [n, out] codes."""
    return torch.stack([words >> shift & 15 for shift in _SHIFTS], -1).flatten(1)


def _along_inputs(words: Tensor) -> Tensor:
    """From [in, out / 8] words of outputs to [out, in / 8] words of inputs.

    That transposes each square of eight words of eight codes, by swapping its corners at three sizes.
    """
    rows = [each.clone() for each in words.unflatten(0, (-1, CODES_PER_WORD)).unbind(1)]
    for distance, mask in [(4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)]:
        for upper in (row for row in range(CODES_PER_WORD) if not row & distance):
            difference = (rows[upper] >> 4 * distance ^ rows[upper + distance]) & mask
            rows[upper + distance] ^= difference
            rows[upper] ^= difference << 4 * distance
    return torch.stack([rows[shift // 4].T for shift in _SHIFTS], 1).flatten(0, 1)


@dataclass(frozen=True)
class Awq(QuantizationMethod):
    """Four-bit integers, with a scale and a zero point for each group of inputs."""

    method: ClassVar[str] = "awq"
    tensors: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "scales")

    group_size: int | None  # None makes one group of all the inputs.

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """An older quant_config.json has other names for the first two options."""
        older = {"bits": config.get("w_bit", 4), "group_size": config.get("q_group_size", 128)}
        config = {**older, "zero_point": True, **config}
        group_size = None if config["group_size"] == -1 else size(config, "group_size")
        unsupported = {
            "bits": config["bits"] != 4,
            "group_size": bool(group_size and group_size % CODES_PER_WORD),
            "zero_point": not flag(config, "zero_point"),
            "backend": config.get("backend") == "llm-awq",
            **{
                key: str(config.get(key, "gemm")).lower() != "gemm"
                for key in ("version", "format", "checkpoint_format")
            },
        }
        refuse("AWQ", config, unsupported)
        return cls(group_size)

    @property
    def bits_per_weight(self) -> float:
        return 4 + (32 / self.group_size if self.group_size else 0)

    def read_linear(self, weights: Weights, name: str, shape: Shape, rows: range) -> Matrix | None:
        if not weights.has(f"{name}.qweight"):
            return None
        width, depth = shape
        if width % CODES_PER_WORD or depth % CODES_PER_WORD:
            raise StartupError(f"AWQ needs sizes that are multiples of 8, and {name} has shape {shape}")
        group_size = self.group_size or depth
        groups = -(-depth // group_size)
        first, skipped = divmod(rows.start, CODES_PER_WORD)
        own_words = slice(first, -(-rows.stop // CODES_PER_WORD))
        own = slice(skipped, skipped + len(rows))

        scales = weights.take(f"{name}.scales", (groups, width), torch.float32)[:, rows.start : rows.stop]
        zeros = weights.take(f"{name}.qzeros", (groups, width // CODES_PER_WORD), torch.int32)[:, own_words]
        stored = weights.take(f"{name}.qweight", (depth, width // CODES_PER_WORD), torch.int32)
        codes = zeros.new_empty(len(rows), depth // CODES_PER_WORD)
        for index, part in enumerate(codes.split(_INPUTS_AT_ONCE // CODES_PER_WORD, 1)):
            part.copy_(
                _along_inputs(stored[index * _INPUTS_AT_ONCE : (index + 1) * _INPUTS_AT_ONCE, own_words])[own]
            )
        return Quantized(Encoding.INT4, codes, int4_scales(scales, _by_output(zeros)[:, own]).T, group_size)
