"""How much memory this process can still take, and giving back what it no longer uses."""

import contextlib
import ctypes
from pathlib import Path

import psutil

# A container's limit, its statistics, and the one of them that cannot be reclaimed: cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In bytes. Inside a container the host's figure alone would invite the out-of-memory killer."""
    free = psutil.virtual_memory().available
    for limit, statistics, key in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # No such cgroup, or a limit of "max".
            used = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())[key]
            free = min(free, int((cgroup / limit).read_text()) - int(used))
    return max(0, free)


def trim_heap() -> None:
    """glibc keeps what is freed between live blocks, such as the buffers that weights were read into."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
