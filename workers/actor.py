"""The Worker actor: one rank in a Ray process of its own, and the steps that bring it up."""

import itertools
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayTaskError

from seriatim.workers import channel
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.core_sharing import CoreSharing
from seriatim.workers.garbage import collect_rarely
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, SchedulerOutput
from seriatim.workers.protocol.tensors import WeightSet
from seriatim.workers.worker import WorkerBase

if TYPE_CHECKING:
    from seriatim.workers.distributed.rendezvous import RayStore
    from seriatim.workers.loader.reader import WeightReader
    from seriatim.workers.startup.base import Startup

# Added to a step's time limit while ranks start, and for gloo, whose own limit must not fire before ours.
_GRACE_S = 300
PULSE_GROUP = "pulse"


@dataclass(frozen=True)
class Place:
    """Where a rank runs."""

    node: str
    gpu: str | None


@dataclass(frozen=True)
class Loaded:
    """A rank that has its weights."""

    fingerprint: str
    description: str
    max_num_batched_tokens: int


@dataclass(frozen=True)
class Prepared:
    """A rank whose kernels are ready. Its fingerprint now covers any fallback that they took."""

    fingerprint: str
    num_blocks: int
    warnings: list[str]


class Worker(WorkerBase):
    """One rank as a Ray actor. It has its runner once `load` has returned.

    Ray keeps its calls in order because they come from one caller to one thread. `pulse` has another.

    torch and the kernels are imported inside the methods, so that the engine can name this class
    without loading them.
    """

    _startup: "Startup"
    _store: "RayStore"
    _weights: "WeightReader | None" = None
    _channel: channel.BlockingEnd | None = None

    def __init__(self, config: WorkerConfig, rank: int, size: int, step_timeout_s: float) -> None:
        self._config = config
        self._rank = rank
        self._size = size
        self._timeout_s = step_timeout_s
        self._turns = CoreSharing()

    def place(self) -> Place:
        gpus = ray.get_gpu_ids() if self._config.device == "cuda" else []
        return Place(str(ray.get_runtime_context().get_node_id()), str(gpus[0]) if gpus else None)

    def load(
        self,
        group_name: str,
        places: list[Place],
        threads: int,
        neighbours: int,
        version: WeightSet | None = None,
    ) -> Loaded:
        """`group_name` is unique to these ranks, and `neighbours` ranks of all engines share this node."""
        from seriatim.workers.distributed.rendezvous import RayStore
        from seriatim.workers.models.weight_set import open_weights
        from seriatim.workers.startup.base import CpuStartup, Group
        from seriatim.workers.startup.live_weights import LiveWeights

        own = places[self._rank]
        timeout_s = self._timeout_s + _GRACE_S
        self._store = RayStore(group_name, timeout_s)
        group = Group(self._rank, self._size, self._store, ray.util.get_node_ip_address(), timeout_s)
        self._weights = open_weights(self._config, version)
        if own.gpu is None:
            self._startup = CpuStartup(self._config, group, threads, neighbours, self._weights)
        else:
            from seriatim.workers.startup.gpu import GpuStartup  # A CPU worker need not have Triton.

            crowded = len(set(places)) < len(places)
            self._startup = GpuStartup(self._config, group, visible_index(own.gpu), crowded, self._weights)
        runner = self.runner = self._startup.runner
        self.weights = LiveWeights(runner, version, neighbours)
        return Loaded(runner.fingerprint, self._startup.description, runner.config.max_num_batched_tokens)

    def prepare(self) -> Prepared:
        self._weights = None  # It would keep this version in the object store.
        self._store.clear()  # Every rank has loaded, so every rank has joined.
        with self._watched(self._timeout_s + _GRACE_S):
            num_blocks = self._startup.count_blocks()
        return Prepared(self.runner.fingerprint, num_blocks, self._startup.warnings)

    def allocate_cache(self, num_blocks: int) -> None:
        with self._watched(self._timeout_s + _GRACE_S):
            self._startup.allocate_cache(num_blocks)
        collect_rarely()

    def progress(self) -> str:
        """How far its start has come. It runs on the thread of `pulse`."""
        if hasattr(self, "_startup"):
            return f"Preparing kernels: {self._startup.count_cached_kernels()} compiled so far"
        if self._weights is None:
            return "Fetching weights and loading torch"
        if self._weights.share_taken < 1:
            return f"Loading weights: {self._weights.share_taken:.0%}"
        return "Hashing the weights for the fingerprint, which is done once"

    def pulse(self, wait_s: float) -> int:
        """It waits, so that the engine always has a call open, and learns of this rank's death at once."""
        time.sleep(wait_s)
        return self.runner.num_layers_run

    def import_grammar_engines(self) -> None:
        """Left to the first grammar, it would pause the streams of that moment for a second."""
        import seriatim.workers.grammar.engines  # noqa: F401

    def share_cores(self, change: int) -> None:
        """One more image is being encoded, or one fewer."""
        self._turns.num_others += change if self._config.device == "cpu" else 0

    def listen(self) -> str:
        """Returns the address at which an engine on this node can open a channel."""
        address = channel.new_address()
        self._listener = channel.listen(address)
        return address

    def serve_channel(self) -> None:
        """Answer the channel's calls, until a None says that the next call comes through Ray."""
        self._channel = self._channel or channel.BlockingEnd(self._listener)
        try:
            for number, method, arguments in itertools.takewhile(bool, self._channel):
                try:
                    answer: tuple[Any, ...] = number, getattr(self, method)(*arguments), None
                except Exception as error:
                    answer = number, None, RayTaskError(method, traceback.format_exc(), error)
                self._channel.send(answer)
        except BaseException:
            self._channel.close()  # Or the engine would wait for answers.
            raise

    def execute(self, plan: SchedulerOutput | None) -> ModelRunnerOutput | None:
        """The last stage's ranks all reach the same result, so only the last one sends it."""
        with self._turns.taken(), self._watched(self._timeout_s):
            result = super().execute(plan)
        return result if self._rank == self._size - 1 else None

    @contextmanager
    def _watched(self, timeout_s: float) -> Iterator[None]:
        with self.runner.communicator.watched(timeout_s), self.runner.stages.watched(timeout_s):
            yield


def visible_index(gpu: str) -> int:
    """CUDA's number for one of Ray's GPUs. Ray shows a worker only its own, unless it is told not to."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(gpu) if visible else int(gpu)
