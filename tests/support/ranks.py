"""Ranks as threads of this process, or as processes."""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from ray import cloudpickle
from torch.distributed import FileStore, HashStore

from seriatim.workers.startup.base import Group


def on_ranks(size, function, timeout_s=60):
    """What `function(group)` gives on each rank."""
    store = HashStore()
    with ThreadPoolExecutor(size) as pool:
        return list(
            pool.map(function, (Group(rank, size, store, "127.0.0.1", timeout_s) for rank in range(size)))
        )


def _as_rank(pickled, rank, size, folder, timeout_s):
    return cloudpickle.loads(pickled)(Group(rank, size, FileStore(f"{folder}/store"), "127.0.0.1", timeout_s))


def in_processes(size, function, timeout_s=60):
    """The same. The function travels by value, since a test's module cannot be imported by name."""
    module = sys.modules[function.__module__]
    cloudpickle.register_pickle_by_value(module)
    pickled = cloudpickle.dumps(function)
    cloudpickle.unregister_pickle_by_value(module)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, spawn) as pool:
        calls = [pool.submit(_as_rank, pickled, rank, size, folder, timeout_s) for rank in range(size)]
        return [call.result() for call in calls]
