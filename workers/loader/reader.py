"""Strict reading of safetensors: a missing tensor, a wrong shape or a leftover is an error."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from seriatim.workers.config.source import check_safetensors
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.digest import weights_digest

Index = int | slice | tuple[int | slice, ...]  # A scalar is read with ().
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_TYPES = {**_FLOATS, "U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
_TYPES["F8_E4M3"] = torch.float8_e4m3fn
_CARRIERS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64}


class Stored(Protocol):
    """A tensor of which only what is indexed gets read."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def __getitem__(self, index: Index, /) -> Tensor: ...


class Weights(Protocol):
    """Tensors by their published names. Each is taken, or ignored, once."""

    num_bytes: int  # Of the whole model, once loaded.

    def digest(self) -> str: ...
    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Stored:
        """Floats are converted to `dtype`, or to the model's. Integers and FP8 must be stored as `dtype`."""

    def has(self, name: str) -> bool: ...

    def stored_as(self, name: str) -> tuple[tuple[int, ...], torch.dtype | None]:
        """The shape and type of a tensor that it has."""

    def ignore(self, name: str) -> None: ...
    def ignore_under(self, prefixes: tuple[str, ...]) -> None: ...
    def check_nothing_left(self) -> None: ...


@dataclass(frozen=True)
class _InFile:
    path: Path
    offset: int
    shape: tuple[int, ...]
    stored_type: str
    dtype: torch.dtype

    def __getitem__(self, index: Index) -> Tensor:
        """The mapping ends with the call. One that lasted would count every page read as resident memory."""
        stored = _TYPES[self.stored_type]
        mapped = np.memmap(self.path, _CARRIERS[stored.itemsize], "r", self.offset, self.shape or 1)
        return torch.from_numpy(np.array(mapped.reshape(self.shape)[index])).view(stored).to(self.dtype)


def _list_tensors(path: Path, dtype: torch.dtype) -> Iterator[tuple[str, _InFile]]:
    """safetensors checks the file, but tells no offsets, and parses the header again for each mapping."""
    check_safetensors(path)
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    for name, entry in header.items():
        served = dtype if entry["dtype"] in _FLOATS else _TYPES.get(entry["dtype"], dtype)
        yield (
            name,
            _InFile(path, start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"], served),
        )


class WeightReader:
    """The tensors of a checkpoint's safetensors files."""

    def __init__(self, files: Iterable[Path], dtype: torch.dtype) -> None:
        self._files = list(files)
        self._dtype = dtype
        self._unread = {name: tensor for path in self._files for name, tensor in _list_tensors(path, dtype)}
        self._num_tensors = len(self._unread)
        self.num_bytes = sum(math.prod(each.shape) * each.dtype.itemsize for each in self._unread.values())

    @property
    def share_taken(self) -> float:
        """Of the tensors. Another thread may ask."""
        return 1 - len(self._unread) / max(1, self._num_tensors)

    def digest(self) -> str:
        return weights_digest(self._files)

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Stored:
        if name not in self._unread:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config calls for")
        tensor = self._unread.pop(name)
        dtype = dtype or self._dtype
        if tensor.shape != shape:
            raise StartupError(
                f"the tensor {name} has shape {tensor.shape}, but the config calls for {shape}"
            )
        if _TYPES.get(tensor.stored_type) not in (_FLOATS.values() if dtype in _FLOATS.values() else [dtype]):
            raise StartupError(f"the tensor {name} is of type {tensor.stored_type}, which is not supported")
        return replace(tensor, dtype=dtype)

    def has(self, name: str) -> bool:
        return name in self._unread

    def stored_as(self, name: str) -> tuple[tuple[int, ...], torch.dtype | None]:
        return self._unread[name].shape, _TYPES.get(self._unread[name].stored_type)

    def ignore(self, name: str) -> None:
        self._unread.pop(name, None)

    def ignore_under(self, prefixes: tuple[str, ...]) -> None:
        self._unread = {name: each for name, each in self._unread.items() if not name.startswith(prefixes)}

    def check_nothing_left(self, prefixes: tuple[str, ...] = ("",)) -> None:
        if left := sorted(name for name in self._unread if name.startswith(prefixes)):
            names = ", ".join(left[:5])
            raise StartupError(
                f"the checkpoint has {len(left)} tensors that its config does not call for: {names}"
            )
