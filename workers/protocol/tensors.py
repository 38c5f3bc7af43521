"""Weights and adapters on their way to the workers. Nothing here needs torch."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]
# torch's name for each type that safetensors has, and its size.
STORED_TYPES = {
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "I32": ("int32", 4),
    "I64": ("int64", 8),
}


def fetched(value: Any) -> Any:
    """The value itself, or what it refers to in Ray's object store."""
    if type(value).__name__ != "ObjectRef":
        return value
    import ray

    return ray.get(value)


@dataclass(frozen=True)
class TensorData:
    """A tensor's bytes, as safetensors would store them."""

    shape: tuple[int, ...]
    stored_type: str
    digest: str  # Of the bytes.
    data: Any = field(repr=False)  # An array of them, or a reference to one.

    @classmethod
    def of(cls, shape: tuple[int, ...], stored_type: str, data: Bytes) -> "TensorData":
        return cls(shape, stored_type, hashlib.sha256(data.data).hexdigest(), data)

    def read(self) -> Bytes:
        data: Bytes = fetched(self.data)
        return data


@dataclass(frozen=True)
class WeightSet:
    """A version of the model's weights: a checkpoint, with any tensors that a trainer has pushed over it."""

    checkpoint: Mapping[str, TensorData] | None = None  # None is the one that the server was started on.
    pushed: Mapping[str, TensorData] = field(default_factory=dict)
    covers_all: bool = False  # A tensor that was not pushed is an error.


@dataclass(frozen=True)
class AdapterFiles:
    """A LoRA adapter as PEFT saved it, once its options are known to be ones that we honour."""

    tensors: Mapping[str, TensorData]
    alpha: float
    alpha_pattern: Mapping[str, float]
    is_rank_stabilised: bool
    # Once it is `put`: a reference to every tensor's bytes, by name.
    data: Any = field(default=None, repr=False)

    def put(self, store: Callable[[Any], Any]) -> "AdapterFiles":
        """With the bytes in a store as one object, so that the rest can go with a call."""
        data = store({name: each.data for name, each in self.tensors.items()})
        return replace(
            self, tensors={name: replace(each, data=None) for name, each in self.tensors.items()}, data=data
        )

    def with_data(self) -> Mapping[str, TensorData]:
        if self.data is None:
            return self.tensors
        data = fetched(self.data)
        return {name: replace(each, data=data[name]) for name, each in self.tensors.items()}
