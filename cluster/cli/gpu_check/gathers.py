"""A gather between two kernels in a captured graph, over NCCL and through peer memory, on up to four GPUs."""

from functools import partial

import numpy as np
import torch

from seriatim.cluster.cli.gpu_check.models import all_scaled, scaled
from seriatim.cluster.cli.gpu_check.ranks import on_ranks
from seriatim.cluster.cli.gpu_check.report import Cell, Report
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.timing import microseconds
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.distributed.nccl import import_nccl
from seriatim.workers.distributed.peer_memory import PeerMemory, PeerMemoryUnusable
from seriatim.workers.errors import StartupError
from seriatim.workers.startup.base import Group


def _check_and_time(gpu: Gpu, ranks: Communicator, width: int, replays: int) -> tuple[bool, float]:
    source = gpu.upload(np.zeros(width, np.int32))
    own = gpu.upload(np.zeros(width, np.int32))
    gathered = gpu.upload(np.zeros((ranks.size, width), np.int32))

    def work() -> None:
        torch.add(source, ranks.rank, out=own)
        ranks.all_gather(own, gathered)
        gathered.mul_(2)

    (replay,) = gpu.capture([work])
    downloads = []
    for turn in range(replays):  # Nothing waits until all are queued, as in serving.
        gpu.upload(np.arange(width, dtype=np.int32) * turn, source)
        replay()
        downloads.append(gpu.download(gathered))
    expected = (2 * (np.arange(width) * turn + np.arange(ranks.size)[:, None]) for turn in range(replays))
    matches = [np.array_equal(wait()[0], right) for wait, right in zip(downloads, expected, strict=True)]
    return all(matches), microseconds(gpu, partial(ranks.all_gather, own, gathered))


def _as_rank(group: Group, spec: ModelSpec) -> tuple[list[dict[str, Cell]], str | None]:
    """This rank's rows, and why peer memory cannot be used, if it cannot."""
    gpu = Gpu(torch.bfloat16, group.rank)
    nccl = group.over_nccl(gpu)
    transports: dict[str, Communicator] = {"NCCL": nccl}
    rows: list[dict[str, Cell]] = []
    unusable = None
    with nccl.watched(group.timeout_s):
        try:
            transports["peer memory"] = PeerMemory(nccl, gpu, group.host)
        except PeerMemoryUnusable as reason:
            unusable = str(reason)
        for name, ranks in transports.items():
            for tokens in all_scaled(spec, 4, 64, 256):
                width = tokens * spec.hidden_size // 8  # In int32s, a quarter of their 16-bit activations.
                is_right, took = _check_and_time(gpu, ranks, width, scaled(spec, 50))
                result = "right" if is_right else "WRONG"
                rows.append({"through": name, "bytes_a_rank": 4 * width, "result": result, "us": took})
    return rows, unusable


def run(spec: ModelSpec, report: Report) -> None:
    size = min(torch.cuda.device_count(), 4)
    if size == 1:
        try:
            import_nccl()
        except StartupError:
            report.note("Not run, since there is one GPU and no NCCL.")
            return
        report.note(
            "With one GPU a gather only copies: this shows the calls and the capture, and no transport."
        )
    by_rank = on_ranks(size, _as_rank, spec)
    rows, unusable = by_rank[0]
    for row in rows:
        report.row(GPUs=size, **row)
    if unusable:
        report.note(f"Peer memory would not be used: {unusable}.")
    if any(row["result"] != "right" for rows, _ in by_rank for row in rows):
        report.fail("a gather gave some rank the wrong bytes")
