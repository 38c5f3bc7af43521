"""compressed-tensors, as LLM Compressor writes it.

FP8 and Int8 keep the name `weight`. `weight_packed` is int32 words of 4 or 8-bit integers, each raised by
half its range and the first input lowest, or else bytes of two NVFP4 codes. All have a `weight_scale`.
NVFP4's is divided by `weight_global_scale`. A packed layer's `weight_zero_point` is packed too, along the
outputs.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from seriatim.kernels.matrices import (
    CODES_PER_WORD,
    NVFP4_GROUP,
    Encoding,
    Matrix,
    Quantized,
    int4_scales,
    int8_scales,
    unpack_codes,
)
from seriatim.workers.config.values import Config, flag, listed, section
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization import stored
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape, refuse
from seriatim.workers.loader.reader import Weights

_LABEL = "compressed-tensors"
_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mixed-precision"),
)
_FUSED_TRANSFORMS = ("weight_input", "weight_output")  # These are in the weights already.


@dataclass(frozen=True)
class Scheme:
    """How one of the config's groups of layers stores its weights."""

    is_float: bool
    bits: int
    block: stored.Block
    symmetric: bool

    @classmethod
    def from_config(cls, given: Config) -> Self:
        config = {"type": "int", "num_bits": 8, "symmetric": True, "group_size": -1, **given}
        size = config["group_size"]
        implied = "tensor" if "group_size" not in given else "channel" if size == -1 else "group"
        strategy = config.get("strategy", implied)
        is_float = config["type"] == "float"
        is_nvfp4 = is_float and config["num_bits"] == 4
        is_grouped = strategy in ("group", "tensor_group")
        unsupported = {
            "type": config["type"] not in ("int", "float"),
            "num_bits": config["num_bits"] not in (4, 8),
            "strategy": strategy
            not in (("tensor_group",) if is_nvfp4 else ("tensor", "channel", "group", "block")),
            "group_size": size != NVFP4_GROUP if is_nvfp4 else is_grouped and not stored.is_block([1, size]),
            "block_structure": strategy == "block" and not stored.is_block(config.get("block_structure")),
            "symmetric": is_float and not flag(config, "symmetric"),
            "dynamic": config.get("dynamic", False) is not False,
            "scale_dtype": "int" in str(config.get("scale_dtype")),
        }
        refuse(_LABEL, config, unsupported)
        sizes = config["block_structure"] if strategy == "block" else (1, size if is_grouped else None)
        block = stored.PER_TENSOR if strategy == "tensor" else stored.Block(*sizes)
        return cls(is_float, int(config["num_bits"]), block, flag(config, "symmetric"))

    def stores(self, dtype: torch.dtype | None) -> bool:
        """Whether its codes may be of that type."""
        if self.is_float:
            return dtype == (stored.FP8 if self.bits == 8 else torch.uint8)
        return dtype == torch.int32 or (dtype == torch.int8 and self.bits == 8)

    def words(self, count: int) -> int:
        return -(-count * self.bits // 32)


def _check_structure(config: Config, has_schemes: bool) -> None:
    """Refuses sparsity, rotations that run with the model, and weights that were saved as floats."""
    transforms = section(section(config, "transform_config"), "config_groups")
    places = [place for name in transforms for place in listed(section(transforms, name), "apply")]
    unsupported = {
        "format": has_schemes and config.get("format", _FORMATS[0]) not in _FORMATS,
        "sparsity_config": section(config, "sparsity_config").get("format", "dense") != "dense",
        "moe_sparsity_config": bool(config.get("moe_sparsity_config")),
        "transform_config": not all(
            isinstance(place, dict) and place.get("location") in _FUSED_TRANSFORMS for place in places
        ),
    }
    refuse(_LABEL, config, unsupported)


@dataclass(frozen=True)
class CompressedTensors(QuantizationMethod):
    """One scheme or several. A layer's tensors tell which of them it has, whatever its name is here."""

    method: ClassVar[str] = "compressed-tensors"
    tensors: ClassVar[tuple[str, ...]] = tuple(
        f"weight_{name}" for name in ("packed", "scale", "global_scale", "zero_point", "g_idx")
    )
    unused_tensors: ClassVar[tuple[str, ...]] = ("weight_shape", *stored.ACTIVATION_TENSORS)

    schemes: tuple[Scheme, ...]
    is_shuffled: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        groups = section(config, "config_groups")
        schemes = []
        is_shuffled = False
        for group in (section(groups, name) for name in sorted(groups)):
            if options := section(group, "weights"):
                schemes.append(Scheme.from_config(options))
                is_shuffled |= options.get("actorder") in (True, "group", "dynamic")
                unsupported = {
                    "format": group.get("format", _FORMATS[0]) not in _FORMATS,
                    "targets": "Embedding" in listed(group, "targets"),
                }
                refuse(_LABEL, group, unsupported)
        _check_structure(config, bool(schemes))
        return cls(tuple(dict.fromkeys(schemes)), is_shuffled)

    @property
    def bits_per_weight(self) -> float:
        return min((scheme.bits + 0.25 for scheme in self.schemes), default=16)

    def read_linear(self, weights: Weights, name: str, shape: Shape, rows: range) -> Matrix | None:
        codes = f"{name}.weight_packed" if weights.has(f"{name}.weight_packed") else f"{name}.weight"
        dtype = stored.stored_type(weights, codes)
        if not (possible := [scheme for scheme in self.schemes if scheme.stores(dtype)]):
            return None

        def likeness(scheme: Scheme) -> tuple[bool, ...]:
            return (
                dtype != torch.int32 or weights.stored_as(codes)[0] == (shape[0], scheme.words(shape[1])),
                stored.fits(weights, f"{name}.weight_scale", shape, scheme.block),
                scheme.symmetric != weights.has(f"{name}.weight_zero_point"),
            )

        scheme = max(possible, key=likeness)
        if not scheme.is_float:
            matrix = _read_integers(weights, scheme, name, shape, rows, dtype == torch.int32)
        elif scheme.bits == 8:
            matrix = stored.read_fp8(weights, name, shape, rows, "weight_scale", [scheme.block])
        else:
            divisors = stored.read_grid(
                weights, f"{name}.weight_global_scale", shape, rows, stored.PER_TENSOR
            )
            return stored.read_nvfp4(weights, name, shape, rows, "weight_packed", 1 / divisors)
        groups = f"{name}.weight_g_idx"
        return stored.sorted_by_group(matrix, weights, groups) if weights.has(groups) else matrix

    def as_expert(self, matrix: Matrix) -> Matrix:
        return stored.with_an_order(matrix) if self.is_shuffled else matrix


def _zero_points(weights: Weights, scheme: Scheme, name: str, shape: Shape, rows: range) -> Tensor:
    """[rows, groups], signed."""
    if stored.stored_type(weights, name) != torch.int32:
        return stored.read_grid(weights, name, shape, rows, scheme.block, torch.int8).int()
    words = weights.take(name, (scheme.words(shape[0]), scheme.block.grid(shape)[1]), torch.int32)[:].T
    raised = unpack_codes(words, scheme.bits)[:, rows.start : rows.stop].T
    return raised - (1 << scheme.bits - 1)


def _read_integers(
    weights: Weights, scheme: Scheme, name: str, shape: Shape, rows: range, is_packed: bool
) -> Quantized:
    width, depth = shape
    if scheme.bits == 4 and depth % CODES_PER_WORD:
        raise StartupError(f"four-bit weights need a multiple of 8 inputs, and {name} has {depth}")
    own = slice(rows.start, rows.stop)
    group_size = scheme.block.inputs or depth
    scales = stored.read_grid(weights, f"{name}.weight_scale", shape, rows, scheme.block)
    zeros = torch.zeros_like(scales, dtype=torch.int32)
    if not scheme.symmetric:
        zeros = _zero_points(weights, scheme, f"{name}.weight_zero_point", shape, rows)
    if is_packed:
        words = weights.take(f"{name}.weight_packed", (width, scheme.words(depth)), torch.int32)[own]
        if scheme.bits == 4:
            return Quantized(Encoding.INT4, words, int4_scales(scales, zeros + 8), group_size)
        codes = words.view(torch.uint8)[:, :depth] ^ 128
    else:
        codes = weights.take(f"{name}.weight", shape, torch.int8)[own].view(torch.uint8)
    if scheme.symmetric:
        return Quantized(Encoding.INT8, codes, scales, group_size)
    return Quantized(Encoding.ASYMMETRIC_INT8, codes, int8_scales(scales, zeros), group_size)
