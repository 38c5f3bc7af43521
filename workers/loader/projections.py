"""Reading some outputs of a linear layer, in whichever format it is stored, and fusing such parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seriatim.kernels.matrices import Matrix, Quantized, storage_of
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape
from seriatim.workers.loader.quantization.stored import stored_type
from seriatim.workers.loader.reader import Stored, Weights

_CODE_TYPES = (torch.float8_e4m3fn, torch.int8, torch.uint8)


class Projection(NamedTuple):
    """A linear layer's weight and bias, before packing."""

    weight: Matrix
    bias: Tensor | None = None


@dataclass(frozen=True)
class StoredRows:
    """Rows of stored matrices, end to end. Each is read only when it is asked for."""

    parts: tuple[tuple[Stored, range], ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(rows) for _, rows in self.parts), self.parts[0][0].shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0][0].dtype

    def __getitem__(self, wanted: slice) -> Tensor:
        start, stop, _ = wanted.indices(self.shape[0])
        pieces = []
        for stored, rows in self.parts:
            if taken := rows[max(start, 0) : max(stop, 0)]:
                pieces.append(stored[taken.start : taken.stop])
            start = start - len(rows)
            stop = stop - len(rows)
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def read_projection(
    weights: Weights, method: QuantizationMethod | None, name: str, shape: Shape, rows: range, biased: bool
) -> Projection:
    """Those outputs of a linear layer, quantised if its tensors are."""
    bias = weights.take(f"{name}.bias", shape[:1])[rows.start : rows.stop] if biased else None
    for tensor in method.unused_tensors if method else ():
        weights.ignore(f"{name}.{tensor}")
    if method and (matrix := method.read_linear(weights, name, shape, rows)) is not None:
        # Some quantisers store a bias of zeros for every layer that has none.
        if not biased and weights.has(f"{name}.bias") and weights.take(f"{name}.bias", shape[:1])[:].any():
            raise StartupError(f"the checkpoint has a tensor {name}.bias, which its config does not call for")
        return Projection(matrix, bias)
    if weights.has(f"{name}.qweight"):
        raise StartupError(
            f"the checkpoint has {name}.qweight, but no quantization_config that says GPTQ or AWQ. "
            "--quantization gptq reads a quantize_config.json instead, "
            "and --quantization awq a quant_config.json"
        )
    try:
        return Projection(StoredRows(((weights.take(f"{name}.weight", shape), rows),)), bias)
    except StartupError:
        if weights.has(f"{name}.weight_packed") or stored_type(weights, f"{name}.weight") in _CODE_TYPES:
            raise StartupError(
                f"the checkpoint's {name} is quantised, but no quantization_config says how, or it is a "
                "layer that has to be in floats"
            ) from None
        raise


def ignore_projection(weights: Weights, method: QuantizationMethod | None, name: str) -> None:
    for tensor in ("weight", "bias", *(method.tensors + method.unused_tensors if method else ())):
        weights.ignore(f"{name}.{tensor}")


def _alike(a: Matrix, b: Matrix) -> bool:
    if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
        return type(a) is type(b)
    if storage_of(a) != storage_of(b):
        return False
    return a.order is b.order if a.order is None or b.order is None else torch.equal(a.order, b.order)


def joined(matrices: Sequence[Matrix]) -> Matrix:
    """The outputs of matrices that are stored alike, end to end."""
    first = matrices[0]
    if isinstance(first, Quantized):
        each = [matrix.by_output for matrix in matrices if isinstance(matrix, Quantized)]
        tensors: dict[str, Any] = {name: torch.cat([own[name] for own in each]) for name in first.by_output}
        return replace(first, **tensors)
    if isinstance(first, StoredRows):
        return StoredRows(
            tuple(part for each in matrices if isinstance(each, StoredRows) for part in each.parts)
        )
    return torch.cat([matrix[:] for matrix in matrices if not isinstance(matrix, Quantized)])


def fuse(parts: Sequence[Projection]) -> Sequence[Projection]:
    """One projection with all their outputs, unless they differ in format or in the order of their inputs."""
    first = parts[0].weight
    weights = [part.weight for part in parts]
    if len(parts) == 1 or not all(_alike(first, weight) for weight in weights):
        return parts
    biases = [part.bias for part in parts if part.bias is not None]
    bias = torch.cat(biases) if biases else None
    return [Projection(joined(weights), bias)]
