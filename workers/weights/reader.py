"""Strict reading of safetensors: a missing tensor, a wrong shape or a leftover is an error."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from seriatim.workers.errors import StartupError
from seriatim.workers.weights.digest import weights_digest

_FLOAT_TYPES = ("BF16", "F16", "F32")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path} as safetensors: {error}") from None


class Weights(Protocol):
    """Tensors by their published names. Each is read, or ignored, once."""

    num_elements: int

    def digest(self) -> str: ...
    def read(self, name: str, shape: tuple[int, ...], rows: range | None = None) -> Tensor: ...
    def has(self, name: str) -> bool: ...
    def ignore(self, name: str) -> None: ...
    def check_nothing_left(self) -> None: ...


class WeightReader:
    def __init__(self, files: Iterable[Path], dtype: torch.dtype) -> None:
        self._files, self._dtype, self.num_elements = list(files), dtype, 0
        self._unread: dict[str, Path] = {}
        for path in self._files:
            with _open(path) as file:
                names = file.keys()
                self._unread.update(dict.fromkeys(names, path))
                self.num_elements += sum(math.prod(file.get_slice(name).get_shape()) for name in names)

    def digest(self) -> str:
        return weights_digest(self._files)

    def read(self, name: str, shape: tuple[int, ...], rows: range | None = None) -> Tensor:
        """Only the wanted rows leave the disk. The result may still map the file, so copy what is kept."""
        if name not in self._unread:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config calls for")
        with _open(self._unread.pop(name)) as file:
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape:
                found = tuple(stored.get_shape())
                raise StartupError(f"the tensor {name} has shape {found}, but the config calls for {shape}")
            if stored.get_dtype() not in _FLOAT_TYPES:
                raise StartupError(
                    f"the tensor {name} is of type {stored.get_dtype()}, which is not supported"
                )
            tensor: Tensor = stored[:] if rows is None else stored[rows.start : rows.stop]
        return tensor.to(self._dtype, copy=len(shape) == 1)

    def has(self, name: str) -> bool:
        return name in self._unread

    def ignore(self, name: str) -> None:
        self._unread.pop(name, None)

    def check_nothing_left(self) -> None:
        if self._unread:
            names = ", ".join(sorted(self._unread)[:5])
            raise StartupError(
                f"the checkpoint has {len(self._unread)} tensors that its config does not call for: {names}"
            )
