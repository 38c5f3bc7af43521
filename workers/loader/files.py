"""The tensors of a safetensors file, and digests of their bytes. It needs no torch."""

import contextlib
import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from seriatim.kernels.cache_dir import cache_dir
from seriatim.workers.config.source import check_safetensors
from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.tensors import Bytes, TensorData

_SHA256 = re.compile(r"[0-9a-f]{64}")
_READ_BYTES = 4 << 20


@dataclass(frozen=True)
class FileTensor:
    """Where a tensor's bytes lie."""

    shape: tuple[int, ...]
    stored_type: str
    path: Path
    offset: int
    size: int

    def read(self) -> Bytes:
        """A mapping. One that was kept would count every page read as resident memory."""
        return (
            np.memmap(self.path, np.uint8, "r", self.offset, self.size)
            if self.size
            else np.empty(0, np.uint8)
        )

    def copied(self) -> TensorData:
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        if len(data) < self.size:
            raise StartupError(f"{self.path} was cut short while it was being read")
        return TensorData.of(self.shape, self.stored_type, data)

    def hashed(self) -> str:
        digest = hashlib.sha256()
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.size, _READ_BYTES):
                digest.update(file.read(min(_READ_BYTES, self.size - start)))
        return digest.hexdigest()


def list_tensors(path: Path) -> dict[str, FileTensor]:
    """safetensors checks the file, but tells no offsets, and parses the header again for each mapping."""
    check_safetensors(path)
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: FileTensor(tuple(entry["shape"]), entry["dtype"], path, start + first, end - first)
        for name, entry in header.items()
        for first, end in [entry["data_offsets"]]
    }


def tensor_digests(path: Path) -> dict[str, str]:
    """By name. They are kept on disk, so a file is read for them only once."""
    memo = cache_dir() / "digests-v2" / _identity(path)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            memo.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(memo.with_suffix(".lock")))  # One of a node's ranks reads for all.
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(memo.read_bytes()))
        tensors = list_tensors(path)
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            digests = dict(zip(tensors, pool.map(FileTensor.hashed, tensors.values()), strict=True))
        with contextlib.suppress(OSError):
            memo.write_text(json.dumps(digests))
    return digests


def _identity(path: Path) -> str:
    """The hub's cache names a large file by its SHA-256. Any other is known by its place and its times.

    With Xet that name is only a link, to a file that is named by another kind of hash.
    """
    status = path.stat()  # It raises for a loop of links.
    while not (path.parent.name == "blobs" and _SHA256.fullmatch(path.name)):
        if not path.is_symlink():
            key = (str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            return hashlib.sha256(repr(key).encode()).hexdigest()
        path = path.parent / path.readlink()
    return path.name
