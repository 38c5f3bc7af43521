"""One contract for every communicator. Real NCCL takes part wherever there are GPUs enough."""

import contextlib
import importlib.util
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import ThroughHost
from seriatim.workers.distributed.nccl import import_nccl, interface_of
from seriatim.workers.distributed.peer_memory import PeerMemory
from seriatim.workers.distributed.watchdog import Watchdog
from seriatim.workers.errors import StartupError
from tests.support import simulated_gpu, simulated_nccl
from tests.support.ranks import in_processes, on_ranks


@pytest.fixture(
    params=["gloo", "gloo from a simulated GPU", "simulated NCCL", "NCCL", "NCCL and peer memory"]
)
def together(request):
    """Runs `function(device, communicator)` on each of so many ranks."""
    kind = request.param

    def join(group):
        if kind == "gloo":
            return Host(None), group.over_gloo()
        gpu = Gpu(torch.bfloat16, group.rank)
        if "peer" in kind:
            return gpu, PeerMemory(group.over_nccl(gpu), gpu, group.host)
        if "NCCL" in kind:
            return gpu, group.over_nccl(gpu)
        return gpu, ThroughHost(group.over_gloo(), gpu)

    def run(size, function, timeout_s=60):
        is_real = kind.startswith("NCCL")
        if is_real and (torch.cuda.device_count() < size or not importlib.util.find_spec("cupy")):
            pytest.skip(f"needs cupy and {size} GPUs")
        if is_real:  # A process captures one graph at a time, so threads will not do.
            return in_processes(size, lambda group: function(*join(group)), 120)
        done = threading.Barrier(size, timeout=60)

        def rank(group):
            joined = join(group)
            try:
                return function(*joined)
            finally:
                done.wait()  # A rank that left would close its connections.
                simulated_gpu.stop()

        return on_ranks(size, rank, timeout_s)

    with simulated_gpu.installed() if "simulated" in kind else contextlib.nullcontext():
        yield run


def message(rank, turn, size_bytes):
    """Random bytes, which hold every kind of NaN."""
    return np.random.default_rng([rank, turn]).integers(0, 256, size_bytes, np.uint8)


@pytest.mark.parametrize("size", [2, 3])
def test_every_rank_gets_every_ranks_bytes_in_order(together, size):
    turns = list(
        enumerate([(torch.bfloat16, 2), (torch.float32, 1 << 20), (torch.float16, 14), (torch.int32, 4)])
    )

    def gather(device, ranks):
        downloads = []
        for turn, (dtype, count) in turns:
            own = device.upload(message(ranks.rank, turn, count))
            out = device.upload(np.zeros((size, count), np.uint8))
            ranks.all_gather(own.view(dtype), out.view(dtype))
            downloads.append((own, device.download(out)))
        return [wait()[0].tobytes() for _, wait in downloads]

    expected = [
        b"".join(message(rank, turn, count).tobytes() for rank in range(size)) for turn, (_, count) in turns
    ]
    assert together(size, gather) == [expected] * size


def test_every_rank_gets_its_own_part_from_every_rank(together):
    def exchange(device, ranks):
        parts = device.upload(np.stack([message(ranks.rank, peer, 4000) for peer in range(3)]))
        out = device.upload(np.zeros((3, 4000), np.uint8))
        ranks.all_to_all(parts.view(torch.float32), out.view(torch.float32))
        return device.download(out)()[0].tobytes()

    expected = [b"".join(message(peer, rank, 4000).tobytes() for peer in range(3)) for rank in range(3)]
    assert together(3, exchange) == expected


def test_a_gather_is_repeated_on_the_same_buffers(together):
    def gather(device, ranks):
        own = device.upload(np.zeros(8, np.uint8))
        out = device.upload(np.zeros((2, 8), np.uint8))
        works = [lambda: ranks.all_gather(own, out)]
        (again,) = device.capture(works) if ranks.can_be_captured else works
        downloads = []
        for turn in range(3):
            device.upload(message(ranks.rank, turn, 8), own)
            again()
            downloads.append(device.download(out))
        return [wait()[0].tobytes() for wait in downloads]

    expected = [message(0, turn, 8).tobytes() + message(1, turn, 8).tobytes() for turn in range(3)]
    assert together(2, gather) == [expected] * 2


def test_buffers_that_would_be_misread_are_refused(together):
    def gather(device, ranks):
        own = device.upload(np.zeros(8, np.int32))
        out = device.upload(np.zeros((2, 8), np.int32))
        for pair in [(own[:4], out), (own[::2], out[:, :4]), (own, out.view(torch.float32))]:
            with pytest.raises(ValueError, match="cannot gather"):
                ranks.all_gather(*pair)

    together(2, gather)


def test_a_rank_that_never_comes_is_an_error_and_not_a_hang(together):
    def gather(device, ranks):
        own = device.upload(np.zeros(8, np.int32))
        out = device.upload(np.zeros((2, 8), np.int32))
        ranks.all_gather(own, out)
        device.download(out)()
        if ranks.rank == 0:
            with pytest.raises(RuntimeError, match=r"Timed out|did not answer within 1 s"), ranks.watched(1):
                ranks.all_gather(own, out)
                device.download(out)()

    together(2, gather, timeout_s=2)


def test_ranks_in_processes_keep_the_contract():
    """Real NCCL's tests run this way, which would otherwise go untested where there is no GPU."""

    def gather(group):
        out = torch.zeros(2, 1, dtype=torch.int32)
        group.over_gloo().all_gather(torch.tensor([group.rank + 5], dtype=torch.int32), out)
        return group.rank, out.tolist()

    assert in_processes(2, gather) == [(0, [[5], [6]]), (1, [[5], [6]])]


@pytest.mark.parametrize(
    ("method", "stage"),
    [("__init__", "joining them"), ("allGather", "the first gather"), ("send", "the first exchange")],
)
def test_a_hang_as_nccl_starts_is_an_error_that_names_the_stage(monkeypatch, method, stage):
    released = threading.Event()
    monkeypatch.setattr("seriatim.workers.distributed.nccl.START_TIMEOUT_S", 2)
    monkeypatch.setattr(simulated_nccl.NcclCommunicator, method, lambda *_: released.wait() and 1 / 0)

    def join(group):
        with pytest.raises(StartupError, match=rf"stopped at {stage} \(no answer in 2 s.*NCCL_SOCKET_IFNAME"):
            group.over_nccl(Gpu(torch.bfloat16, group.rank))
        simulated_gpu.stop()

    with simulated_gpu.installed():
        on_ranks(2, join)
        released.set()


def test_nccl_listens_where_ray_does(monkeypatch):
    interfaces = {
        "docker0": [SimpleNamespace(address="172.17.0.1")],
        "eth1": [SimpleNamespace(address="10.0.0.7")],
    }
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    assert [interface_of(host) for host in ("10.0.0.7", "127.0.0.2", "10.0.0.8")] == ["eth1", "lo", None]


def test_the_watchdog_aborts_on_the_librarys_own_error_and_stays_failed():
    def check():
        raise RuntimeError("remote process exited")

    watchdog = Watchdog(check, abort=(aborted := threading.Event()).set)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="aborted: remote process exited"), watchdog.watching(600):
            assert aborted.wait(60)


@pytest.mark.parametrize(("cuda", "extra"), [("13.0", "nccl"), ("12.8", "nccl-cu12")])
def test_missing_cupy_names_the_extra_to_install(monkeypatch, cuda, extra):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(StartupError, match=rf"pip install '\.\[{extra}\]'"):
        import_nccl()
