"""An engine whose ranks are threads of this process, which makes any layout cheap."""

from concurrent.futures import ThreadPoolExecutor

from torch.distributed import HashStore

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.local import LocalEngine
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.base import Group
from seriatim.workers.startup.gpu import GpuStartup
from seriatim.workers.vision.tower import Tower
from seriatim.workers.worker import WorkerBase
from tests.support.in_process import InProcess, ModelSource

_NUM_BLOCKS = 400


def _start(config, group):
    if config.device == "cuda":
        startup = GpuStartup(config, group, group.rank)
        startup.allocate_cache(startup.count_blocks())
        return WorkerBase(startup.runner)
    own, across = (
        each.over_gloo() if each.size > 1 else SingleRank() for each in group.split(config.num_stages)
    )
    runner = ModelRunner(config, Host(CpuKernels()), own, None, across)
    runner.allocate_cache(config.num_blocks or _NUM_BLOCKS)
    return WorkerBase(runner)


class Threaded(InProcess):
    """The routes over it. A simulated GPU's ranks need `num_gpu_blocks_override`."""

    def __init__(self, model, **given):
        settings = Settings(model=str(model), **given)
        config = open_checkpoint(settings).config
        size, store = settings.workers_per_engine, HashStore()
        self._threads = [ThreadPoolExecutor(1) for _ in range(size)]
        self.workers = self.on_each(lambda rank: _start(config, Group(rank, size, store, "127.0.0.1", 60)))
        tower = Tower(config) if config.spec.vision else None
        runner = self.workers[-1].runner
        engine = LocalEngine(runner, settings.plans_in_flight, settings.max_decode_steps, tower=tower)
        engine.executor._worker = self
        super().__init__(model, ModelSource(engine), **given)

    def on_each(self, function):
        calls = [thread.submit(function, rank) for rank, thread in enumerate(self._threads)]
        return [call.result() for call in calls]

    def call(self, method, *arguments):
        return self.on_each(lambda rank: getattr(self.workers[rank], method)(*arguments))

    def __getattr__(self, method):
        """As one worker, which answers as the last rank does."""
        getattr(WorkerBase, method)
        return lambda *arguments: self.call(method, *arguments)[-1]
