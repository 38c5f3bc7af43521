"""Ranks as processes on this machine, which meet through a file."""

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

import torch.distributed as dist

from seriatim.workers.startup.base import Group

ALONE = Group(0, 1, None, "127.0.0.1", timeout_s=60)
_T = TypeVar("_T")


def _as_rank(function: Callable[..., _T], rank: int, size: int, folder: str, *arguments: Any) -> _T:
    store = dist.FileStore(f"{folder}/store")  # type: ignore[attr-defined]
    return function(Group(rank, size, store, ALONE.host, ALONE.timeout_s), *arguments)


def on_ranks(size: int, function: Callable[..., _T], *arguments: Any) -> list[_T]:
    """Each rank's `function(group, *arguments)`. If one fails, the others are not left waiting for it."""
    pool = ProcessPoolExecutor(size, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder:
        try:
            calls = [pool.submit(_as_rank, function, rank, size, folder, *arguments) for rank in range(size)]
            for call in as_completed(calls):
                call.result()
            return [call.result() for call in calls]
        finally:
            for process in multiprocessing.active_children():
                process.kill()
            pool.shutdown()
