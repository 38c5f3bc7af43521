"""Reads new weights and adapters, from files or from a trainer's tensors."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from seriatim.cluster.config.checkpoint import open_checkpoint, spec_of
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.errors import unfit_adapter
from seriatim.cluster.protocol.state import Adapter
from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.files import FileTensor, list_tensors
from seriatim.workers.loader.peft_files import read_adapter
from seriatim.workers.protocol.tensors import STORED_TYPES, TensorData, WeightSet, fetched

Put = Callable[[Any], Any]  # Stores a value, and returns what `fetched` turns back into it.
_READERS = 4
_TYPE_NAMED = {name: stored for stored, (name, _) in STORED_TYPES.items()}


def lower_priority() -> None:
    """For a thread that reads while a CPU's steps want every core."""
    with suppress(OSError):  # Some sandboxes refuse it.
        os.nice(10)


def open_adapter(name: str, path: str, settings: Settings, put: Put = lambda value: value) -> Adapter:
    """From a folder or the hub. It raises RequestError."""
    try:
        key, files = read_adapter(ModelSource(path, None, settings.download_dir))
    except (StartupError, OSError) as error:
        raise unfit_adapter(name, str(error)) from None
    return Adapter(name, path, key, put(files.put(put)))


def read_folder(path: str | None, settings: Settings, put: Put) -> WeightSet:
    """It raises ValueError, unless the folder has weights for the same config as the served model's."""

    def stored(tensor: FileTensor) -> TensorData:
        copy = tensor.copied()
        return replace(copy, data=put(copy.data))

    try:
        if path is not None and not Path(path).is_dir():
            raise ValueError(f"{path!r} is not a folder on the node of the coordinator")
        own = ModelSource(settings.model, settings.revision, settings.download_dir)
        source = own if path is None else ModelSource(path)
        if config := source.find("config.json"):
            _check_same_model(settings, read_json(config))
        tensors = {name: each for file in source.weight_files() for name, each in list_tensors(file).items()}
        with ThreadPoolExecutor(_READERS) as pool:
            return WeightSet(dict(zip(tensors, pool.map(stored, tensors.values()), strict=True)))
    except (StartupError, OSError) as error:
        raise ValueError(str(error)) from None


def _check_same_model(settings: Settings, config: dict[str, Any]) -> None:
    """A fresh server on that folder would compute otherwise."""
    served = open_checkpoint(settings).config
    ours = served.spec.named_values()
    theirs = spec_of(served.source, config, settings).for_length(served.max_model_len).named_values()
    if differing := sorted(
        key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key) and key != "vision"
    ):
        raise ValueError(f"its config.json differs from the served model's in {', '.join(differing)}")


def as_tensor_data(named: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> dict[str, TensorData]:
    """From torch's tensors or NumPy's arrays, or references to them. It raises ValueError."""
    return {name: _tensor_data(name, fetched(value)) for name, value in dict(fetched(named)).items()}


def _tensor_data(name: str, value: Any) -> TensorData:
    if isinstance(value, TensorData):
        return value
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(value, torch.Tensor)
    kind = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    if (
        not isinstance(name, str)
        or kind not in _TYPE_NAMED
        or not (is_torch or isinstance(value, np.ndarray))
    ):
        raise ValueError(f"{name!r} is of type {kind}, and weights are tensors of {', '.join(_TYPE_NAMED)}")
    if torch and is_torch:
        data = value.detach().contiguous().reshape(-1).view(torch.uint8).cpu().numpy()
    else:
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return TensorData.of(tuple(value.shape), _TYPE_NAMED[kind], data)
