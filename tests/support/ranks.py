"""Ranks as threads of this process."""

from concurrent.futures import ThreadPoolExecutor

from torch.distributed import HashStore

from seriatim.workers.startup import Group


def on_ranks(size, function, timeout_s=60):
    """What `function(group)` gives on each rank."""
    store = HashStore()
    with ThreadPoolExecutor(size) as pool:
        return list(
            pool.map(function, (Group(rank, size, store, "127.0.0.1", timeout_s) for rank in range(size)))
        )
