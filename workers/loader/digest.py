"""Identifying weights by their content, without reading them all at every start."""

import contextlib
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from seriatim.kernels.cache_dir import cache_dir

_SHA256 = re.compile(r"[0-9a-f]{64}")


def weights_digest(files: Iterable[Path]) -> str:
    digests = (_hub_digest(path) or _file_digest(path.resolve()) for path in files)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _hub_digest(path: Path) -> str | None:
    """The hub's cache names a large file by its SHA-256.

    With Xet that name is only a link, to a file that is named by another kind of hash.
    """
    path.stat()  # It raises for a loop of links.
    while not (path.parent.name == "blobs" and _SHA256.fullmatch(path.name)):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return path.name


def _file_digest(path: Path) -> str:
    status = path.stat()
    key = repr((str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    memo = cache_dir() / "digests-v1" / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            memo.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(memo.with_suffix(".lock")))  # One of a node's ranks reads for all.
        with contextlib.suppress(OSError, ValueError):
            if _SHA256.fullmatch(known := memo.read_text()):
                return known
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        with contextlib.suppress(OSError):
            memo.write_text(digest)
    return digest
