"""Strict reading of safetensors: a missing tensor, a wrong shape or a leftover is an error."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from seriatim.workers.errors import StartupError
from seriatim.workers.loader.files import FileTensor, list_tensors, tensor_digests
from seriatim.workers.protocol.tensors import STORED_TYPES, TensorData

Index = int | slice | tuple[int | slice, ...]  # A scalar is read with ().
Source = FileTensor | TensorData
TYPES: dict[str, torch.dtype] = {stored: getattr(torch, name) for stored, (name, _) in STORED_TYPES.items()}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_CARRIERS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64}


class Stored(Protocol):
    """A tensor of which only what is indexed gets read."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def __getitem__(self, index: Index, /) -> Tensor: ...


class Weights(Protocol):
    """Tensors by their published names. Each has to be taken, at least once, or ignored."""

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
class LazyTensor:
    """A tensor in a file or in the object store."""

    source: Source
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def __getitem__(self, index: Index) -> Tensor:
        stored = TYPES[self.source.stored_type]
        values = self.source.read().view(_CARRIERS[stored.itemsize]).reshape(self.shape)
        return torch.from_numpy(np.array(values[index])).view(stored).to(self.dtype)


def digests_of(sources: Mapping[str, Source]) -> dict[str, str]:
    """Of each one's bytes."""
    in_file = cache(tensor_digests)
    return {
        name: in_file(each.path)[name] if isinstance(each, FileTensor) else each.digest
        for name, each in sources.items()
    }


def tied_heads(digests: Mapping[str, str]) -> list[str]:
    """The output layers that are only a copy of the embedding."""
    embeddings = {digest for name, digest in digests.items() if name.endswith("embed_tokens.weight")}
    return [
        name for name, digest in digests.items() if name.endswith("lm_head.weight") and digest in embeddings
    ]


class WeightReader:
    """The tensors of a checkpoint's safetensors files."""

    def __init__(self, files: Iterable[Path], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._start({name: tensor for path in files for name, tensor in list_tensors(path).items()})

    @classmethod
    def over(cls, sources: Mapping[str, Source], dtype: torch.dtype) -> Self:
        """The same for tensors that may lie anywhere."""
        reader = cls((), dtype)
        reader._start(sources)
        return reader

    def _start(self, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        self._unread = set(sources)
        types = ((each, TYPES.get(each.stored_type, self._dtype)) for each in sources.values())
        self.num_bytes = sum(
            math.prod(each.shape) * (self._dtype if kind in FLOATS else kind).itemsize for each, kind in types
        )

    @property
    def share_taken(self) -> float:
        """Of the tensors. Another thread may ask."""
        return 1 - len(self._unread) / max(1, len(self.sources))

    def digest(self) -> str:
        """Of the tensors alone, so it is the same however they are split over files, or pushed."""
        digests = digests_of(self.sources)
        names = sorted(digests.keys() - tied_heads(digests))
        listed = [
            (name, self.sources[name].shape, self.sources[name].stored_type, digests[name]) for name in names
        ]
        return hashlib.sha256(ascii(listed).encode()).hexdigest()

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Stored:
        if (source := self.sources.get(name)) is None:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config calls for")
        self._unread.discard(name)
        dtype = dtype or self._dtype
        if source.shape != shape:
            raise StartupError(
                f"the tensor {name} has shape {source.shape}, but the config calls for {shape}"
            )
        if TYPES.get(source.stored_type) not in (FLOATS if dtype in FLOATS else [dtype]):
            raise StartupError(f"the tensor {name} is of type {source.stored_type}, which is not supported")
        return LazyTensor(source, dtype)

    def has(self, name: str) -> bool:
        return name in self.sources

    def stored_as(self, name: str) -> tuple[tuple[int, ...], torch.dtype | None]:
        return self.sources[name].shape, TYPES.get(self.sources[name].stored_type)

    def ignore(self, name: str) -> None:
        self._unread.discard(name)

    def ignore_under(self, prefixes: tuple[str, ...]) -> None:
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def check_nothing_left(self, prefixes: tuple[str, ...] = ("",)) -> None:
        if left := sorted(name for name in self._unread if name.startswith(prefixes)):
            names = ", ".join(left[:5])
            raise StartupError(
                f"the checkpoint has {len(left)} tensors that its config does not call for: {names}"
            )
