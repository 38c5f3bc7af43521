"""A stand-in for torch.cuda that runs on the CPU, with a GPU's hazards. Each thread has its own GPU.

Work is queued, and runs only when something waits for it, as late as a real stream could run it. So a
result read too soon is poison, and a staging buffer rewritten too soon uploads the wrong values. A graph
repeats the calls that it recorded, on the same tensors with the same sizes. Memory is counted, and
an op that mixes the host's tensors with the GPU's is an error.
"""

import contextlib
import dataclasses
import os
import sys
import threading
import weakref
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.support import simulated_nccl

DEVICE = torch.device("cpu", 1)  # The index tells what is meant for the GPU from what is meant for the host.
_aten = torch.ops.aten
_local = threading.local()


class SimulatedGpu(TorchDispatchMode):
    total_bytes = 8 << 30
    taken_by_others = 0

    def __init__(self):
        super().__init__()
        self.queue = deque()
        self.num_done = 0
        self.capture = None
        self.num_stalls = self.num_replays = 0  # A stall is a wait for all queued work.
        self.held = self.peak = 0
        self.fraction = 1.0
        self._own = weakref.WeakSet()
        self._pinned = weakref.WeakSet()

    @property
    def free_bytes(self):
        return self.total_bytes - self.held - self.taken_by_others

    def enqueue(self, work):
        (self.queue if self.capture is None else self.capture).append(work)

    def run_until(self, count):
        assert self.capture is None, "the host waited for the GPU during a capture"
        self.num_stalls += count == self.num_done + len(self.queue) > self.num_done
        with _disable_current_modes():
            while self.num_done < count:
                self.num_done += 1
                self.queue.popleft()()

    def synchronize(self):
        self.run_until(self.num_done + len(self.queue))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        here = [tensor.untyped_storage() in self._own for tensor in tensors]
        if kwargs.get("pin_memory"):
            return self._allocate(args[0], kwargs["dtype"], self._pinned)
        if op.is_view or not (any(here) or kwargs.get("device") == DEVICE):
            return op(*args, **kwargs)
        if op is _aten.empty.memory_format:
            return self._allocate(args[0], kwargs.get("dtype"), self._own)

        on_host = [tensor for tensor, own in zip(tensors, here, strict=True) if not own and tensor.dim()]
        if on_host and op not in (_aten.copy_.default, _aten._to_copy.default):
            raise RuntimeError(f"{op} got tensors on the GPU and on the host")
        blocks = on_host and not (args[2:] == (True,) and on_host[0].untyped_storage() in self._pinned)
        if op._schema.is_mutable:
            out = kwargs.get("out", args[0])
            self.enqueue(lambda: op(*args, **kwargs))
        elif any(str(result.type) != "Tensor" for result in op._schema.returns):
            self.synchronize()
            return op(*args, **kwargs)
        else:
            out = self._later(op, args, kwargs)
        if blocks:
            self.synchronize()
        return out

    def _later(self, op, args, kwargs):
        """The results' tensors, which stay poisoned until the op has run."""
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        like = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        out = tree_map_only(
            torch.Tensor, lambda each: self._allocate(each.shape, each.dtype, self._own), like
        )
        self.enqueue(lambda: tree_map(torch.Tensor.copy_, out, op(*args, **kwargs)))
        return out

    def _allocate(self, shape, dtype, home):
        tensor = torch.empty(shape, dtype=dtype)
        storage = tensor.untyped_storage()
        if home is self._own:
            size = storage.nbytes()
            size += -size % (2 << 20) if size >= 10 << 20 else 0  # As torch's allocator rounds.
            if size > min(self.fraction * self.total_bytes - self.held, self.free_bytes):
                raise torch.OutOfMemoryError("CUDA out of memory")
            self._count(size)
            weakref.finalize(storage, self._count, -size)
        home.add(storage)
        storage.fill_(0xFF)  # NaN, or -1.
        return tensor

    def _count(self, change):
        self.held += change
        self.peak = max(self.peak, self.held)


def current():
    return _local.gpu


class _Event:
    def __init__(self, enable_timing=False):
        self._gpu = current()

    def record(self):
        self._position = self._gpu.num_done + len(self._gpu.queue)

    def synchronize(self):
        self._gpu.run_until(self._position)

    def elapsed_time(self, end):
        return 1.0


class _Graph:
    def replay(self):
        current().num_replays += 1
        for work in self.works:
            current().enqueue(work)


@contextlib.contextmanager
def _capturing(graph, pool=None, capture_error_mode=None):
    gpu = current()
    gpu.synchronize()
    graph.works = gpu.capture = []
    try:
        yield
    finally:
        gpu.capture = None


class _Queued:
    """The CPU's kernels on the queue. They are a thousand times faster than interpreted ones."""

    device = DEVICE

    def __init__(self, kernels, lock, launcher):
        self._kernels = kernels
        self._lock = lock
        self.activation_dtype = kernels.activation_dtype
        self._launcher = launcher
        self.uses_pdl = launcher.uses_pdl

    def identity(self):
        return self._kernels.identity() | self.tiles.identity()

    def repeatable(self, work):
        return work

    def _make(self, name, *args):
        current().synchronize()
        with _disable_current_modes():
            made = getattr(self._kernels, name)(*args)
        moved = {
            key: value.to(DEVICE) for key, value in vars(made).items() if isinstance(value, torch.Tensor)
        }
        return dataclasses.replace(made, **moved)

    def _run(self, name, args):
        with self._lock:
            getattr(self._kernels, name)(*args)

    def __getattr__(self, name):
        if name in ("chip", "tiles", "matmuls", "compiling", "may_use_newer_mma", "hold_to_mma_sync"):
            return getattr(self._launcher, name)
        if name in ("pack_linear", "pack_gate_up", "pack_experts", "new_cache"):
            return lambda *args: self._make(name, *args)
        if self._launcher.only_compiles:
            return lambda *args: None
        return lambda *args: current().enqueue(lambda: self._run(name, args))


def _start(index):
    if not hasattr(_local, "gpu"):
        _local.gpu = SimulatedGpu().__enter__()


def stop():
    if gpu := vars(_local).pop("gpu", None):
        gpu.__exit__(None, None, None)


@contextlib.contextmanager
def installed(cpu_kernels=False):
    """A thread's GPU comes to be when the product selects it, and lasts until `stop` or the block's end.

    With the CPU's kernels there is no Triton kernel to gather through peer memory, so GPUs cannot map it.
    """
    from seriatim.kernels.cpu.backend import CpuKernels
    from seriatim.kernels.triton.backend import TritonKernels
    from seriatim.kernels.triton.toolchain import MMA_SYNC_SWITCHES
    from seriatim.workers.devices import gpu, timing
    from seriatim.workers.distributed import peer_memory
    from seriatim.workers.startup.tuning import agreement
    from tests.support import simulated_ipc
    from tests.support.interpreter import CHIP, LOCK

    properties = SimpleNamespace(
        name="Simulated GPU",
        major=9,
        minor=0,
        multi_processor_count=CHIP.multiprocessors,
        shared_memory_per_block_optin=CHIP.shared_bytes,
    )
    cuda = mock.patch.multiple(
        torch.cuda,
        set_device=_start,
        device_count=lambda: 2,
        current_device=lambda: 0,
        get_device_capability=lambda index: (properties.major, properties.minor),
        get_device_properties=lambda index: properties,
        get_device_name=lambda index: properties.name,
        synchronize=lambda: current().synchronize(),
        current_stream=lambda: SimpleNamespace(cuda_stream=current()),
        Stream=lambda: None,  # All work shares the one queue.
        stream=contextlib.nullcontext,
        Event=_Event,
        CUDAGraph=_Graph,
        graph=_capturing,
        graph_pool_handle=lambda: None,
        mem_get_info=lambda: (current().free_bytes, current().total_bytes),
        memory_reserved=lambda: current().held,
        max_memory_reserved=lambda: current().peak,
        reset_peak_memory_stats=lambda: setattr(current(), "peak", current().held),
        set_per_process_memory_fraction=lambda fraction: setattr(current(), "fraction", fraction),
        empty_cache=lambda: hasattr(_local, "gpu") and current().synchronize(),
        set_sync_debug_mode=lambda mode: None,
    )
    run = TritonKernels.run

    def enqueue_run(kernels, launch):
        if not launch.options["warmup"]:
            current().enqueue(lambda: run(kernels, launch))

    cuda_modules = SimpleNamespace(nccl=simulated_nccl, runtime=simulated_ipc)
    with contextlib.ExitStack() as stack:
        for patch in (
            cuda,
            mock.patch.object(torch.version, "cuda", "13.0"),
            mock.patch.object(gpu, "CURRENT_GPU", DEVICE),
            mock.patch.object(TritonKernels, "run", enqueue_run),
            mock.patch.object(gpu, "driver_version", lambda: CHIP.driver),
            mock.patch.multiple(timing, LEAST_CALLS=1, ROUNDS=1),  # Every time here is the same.
            mock.patch.multiple(
                peer_memory, CHECKED_SHAPES=((1, 4), (3, 804)), CHECK_ROUNDS=2, CHECK_TIMEOUT_S=60
            ),
            mock.patch.multiple(agreement, TOKENS=17, REPEATS=1),
            mock.patch.object(simulated_ipc, "can_open", not cpu_kernels),
        ):
            stack.enter_context(patch)
        if cpu_kernels:
            stack.enter_context(
                mock.patch.object(
                    gpu, "TritonKernels", lambda *a: _Queued(CpuKernels(), LOCK, TritonKernels(*a))
                )
            )
        stack.callback(stop)
        sys.modules["cupy.cuda"] = cuda_modules
        stack.callback(sys.modules.pop, "cupy.cuda", None)
        for name in set(MMA_SYNC_SWITCHES) - os.environ.keys():  # A fallback sets them.
            stack.callback(os.environ.pop, name, None)
        yield properties


# Put in a sitecustomize.py, this gives a simulated GPU to any process that imports the product's.
_HOOK = """
import importlib.util, sys
class Hook:
    def find_spec(self, name, path, target=None):
        if name != "seriatim.workers.devices.gpu":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        def execute_and_simulate(module):
            execute(module)
            sys.path.append({root!r})
            from tests.support import simulated_gpu
            Hook.kept = simulated_gpu.installed({cpu_kernels})
            Hook.kept.__enter__()
        spec.loader.exec_module = execute_and_simulate
        return spec
sys.meta_path.insert(0, Hook())
"""


def environment(folder, cpu_kernels=False):
    """For a process, and all that it starts, to find two simulated GPUs."""
    hook = _HOOK.format(root=str(Path(__file__).parents[2]), cpu_kernels=cpu_kernels)
    (folder / "sitecustomize.py").write_text(hook)
    gpus = {"CUDA_VISIBLE_DEVICES": "0,1", "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    return {"PYTHONPATH": str(folder), "TRITON_INTERPRET": "1", **gpus}
