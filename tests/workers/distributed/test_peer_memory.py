"""Gathers through peer memory: the real kernel and its PTX barrier, on simulated GPUs that share mappings."""

import threading

import numpy as np
import pytest
import torch

from seriatim.kernels.triton.peer_gather import PeerGather
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.distributed.peer_memory import PeerMemory, PeerMemoryUnusable
from seriatim.workers.layers.buffers import ColumnBuffer
from tests.support import simulated_gpu, simulated_ipc
from tests.support.ranks import on_ranks


@pytest.fixture
def together():
    """Runs `function(gpu, nccl)` on each of so many ranks."""

    def run(size, function):
        done = threading.Barrier(size, timeout=120)

        def rank(group):
            gpu = Gpu(torch.bfloat16, group.rank)
            nccl = group.over_nccl(gpu)
            try:
                return function(gpu, nccl)
            finally:
                done.wait()
                simulated_gpu.stop()

        return on_ranks(size, rank)

    with simulated_gpu.installed():
        yield run


def test_one_launch_puts_every_ranks_columns_in_their_places(together):
    # The third's rows are not whole vectors, so NCCL takes it.
    shapes = [
        (1, 8),
        (3, 3000),
        (1, 12),
        (5, 16),
    ]

    def columns(rank, shape):
        return np.random.default_rng([rank, *shape]).integers(-(2**15), 2**15, shape, np.int16)

    def gather(gpu, nccl):
        ranks = PeerMemory(nccl, gpu, "host")
        results = []
        for rows, width in shapes:
            split = tuple(range(rank * width, (rank + 1) * width) for rank in range(3))
            buffer = ColumnBuffer(split, ranks.rank, 5, torch.int16, gpu.kernels.device).rows(rows)
            gpu.upload(columns(ranks.rank, (rows, width)), buffer.own)
            with gpu.kernels.recording() as launches:
                whole = buffer.gather(ranks)
            results.append((gpu.download(whole)()[0].tolist(), len(launches)))
        return results

    wholes = [np.hstack([columns(rank, shape) for rank in range(3)]).tolist() for shape in shapes]
    assert together(3, gather) == [list(zip(wholes, [1, 1, 0, 1], strict=True))] * 3


def refusals(together, host=lambda rank: "host"):
    """Each rank's reason. NCCL must still work afterwards."""

    def join(gpu, nccl):
        with pytest.raises(PeerMemoryUnusable) as refusal:
            PeerMemory(nccl, gpu, host(nccl.rank))
        own = gpu.upload(np.array([nccl.rank + 5], np.int32))
        out = gpu.upload(np.zeros((2, 1), np.int32))
        nccl.all_gather(own, out)
        assert gpu.download(out)()[0].tolist() == [[5], [6]]
        return str(refusal.value)

    return together(2, join)


def test_ranks_on_two_nodes_stay_with_nccl(together):
    assert all("several nodes" in reason for reason in refusals(together, "node {}".format))


def test_gpus_that_cannot_map_each_other_stay_with_nccl(together, monkeypatch):
    monkeypatch.setattr(simulated_ipc, "can_open", False)
    assert all("cudaErrorPeerAccessUnsupported" in reason for reason in refusals(together))


def test_one_wrong_word_on_one_rank_sends_every_rank_to_nccl(together, monkeypatch):
    gather = PeerGather.__call__

    def faulty(peer, own, whole):
        gather(peer, own, whole)
        whole[-1, -1:].add_(peer._rank)

    monkeypatch.setattr(PeerGather, "__call__", faulty)
    assert refusals(together) == ["it failed on rank 1", "a gather gave other bytes than NCCL's"]


def test_a_first_gather_that_never_ends_sends_every_rank_to_nccl(together, monkeypatch):
    gather = PeerGather.__call__
    monkeypatch.setattr(PeerGather, "__call__", lambda peer, *tensors: peer._rank or gather(peer, *tensors))
    monkeypatch.setattr("seriatim.workers.distributed.peer_memory.CHECK_TIMEOUT_S", 1)
    assert refusals(together)[0] == "a gather did not end within 1 s"


def test_a_rank_that_never_comes_is_an_error_and_not_a_hang(together):
    def gather(gpu, nccl):
        ranks = PeerMemory(nccl, gpu, "host")
        own = gpu.upload(np.zeros(8, np.int32))
        out = gpu.upload(np.zeros((2, 8), np.int32))
        if ranks.rank == 0:
            with pytest.raises(RuntimeError, match="did not answer within 1 s"), ranks.watched(1):
                ranks.all_gather(own, out)
                gpu.download(out)()

    together(2, gather)
