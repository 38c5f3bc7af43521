"""A whole engine on seeded weights, started as a server's is, and kept in one workload's steady state."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from seriatim.cluster.cli.gpu_check.models import scaled, worker_config
from seriatim.cluster.cli.gpu_check.ranks import ALONE
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.cluster.cli.gpu_check.seeded_weights import SeededWeights
from seriatim.cluster.cli.gpu_check.workloads import (
    SAMPLING,
    Workload,
    longest_sequence,
    most_streams,
    random_prompt,
)
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.startup.gpu import GpuStartup
from seriatim.workers.startup.warmup import Warmup


class LenientStartup(GpuStartup):
    """A GPU start-up for measuring.

    It starts on a GPU that a server would refuse for its bits, so that the figures are not lost.
    """

    refusal: str | None = None

    def settle_kernels(self, warmup: Warmup) -> None:
        try:
            super().settle_kernels(warmup)
        except StartupError as error:
            self.refusal = str(error)


def start(spec: ModelSpec, report: Report, graphs: bool = True) -> GpuStartup:
    """With a server's default settings, but for the longest sequence."""
    config = worker_config(
        spec,
        cuda_graphs=graphs,
        max_model_len=longest_sequence(spec),
        max_num_seqs=most_streams(spec),
        max_num_batched_tokens=scaled(spec, 2048),
        auto_batched_tokens=True,
    )
    startup = LenientStartup(config, ALONE, weights=SeededWeights(config))
    try:
        startup.allocate_cache(startup.count_blocks())
    finally:
        for warning in startup.warnings:
            report.note(f"{warning}.")
        if startup.refusal:
            report.fail(
                "a server would refuse to start, and the figures are its last attempt's", startup.refusal
            )
    return startup


def has_room(engine: LocalEngine, workload: Workload, steps: int) -> bool:
    """The first streams decode while the last ones' prompts are computed, so they need more than `steps`."""
    config = engine.runner.config
    each = (
        workload.context
        + steps
        + workload.streams
        + 2 * ((config.spec.widest_window or 0) + config.block_size)
    )
    if (recurrent := engine.runner.recurrent) and workload.streams >= len(recurrent.slots.running):
        return False
    return workload.streams * each + workload.prompt <= engine.scheduler.pool.num_blocks * config.block_size


@contextmanager
def running(engine: LocalEngine, workload: Workload) -> Iterator[Callable[[], object]]:
    """Gives a function that runs one step of it."""
    config = engine.runner.config
    scheduler = engine.scheduler
    draw = random.Random(0)
    names = map(str, itertools.count())
    prompt = random_prompt(config.spec, workload.prompt, draw)

    def sampling(max_tokens: int) -> SamplingParams:
        return SamplingParams(max_tokens, **SAMPLING)

    def drain() -> None:
        while engine.step():
            pass

    def step() -> None:
        if prompt:
            scheduler.add(EngineRequest(next(names), (Choice(prompt, sampling(1)),)))
        if workload.streams:
            engine.step()
        else:
            drain()

    if not workload.streams:
        yield step
        return
    params = sampling(config.max_model_len - workload.context)
    contexts = (random_prompt(config.spec, workload.context, draw) for _ in range(workload.streams))
    preemptions = scheduler.num_preemptions
    scheduler.add(EngineRequest("streams", tuple(Choice(context, params) for context in contexts)))
    try:
        while scheduler.num_waiting or not all(each.num_records for each in scheduler.running.values()):
            engine.step()
        step()  # Plans are made ahead, so the first of this kind runs a step later.
        yield step
        if len(scheduler.running) < workload.streams or scheduler.num_preemptions > preemptions:
            raise RuntimeError("a stream ended or was preempted, so the figure is void")
    finally:
        scheduler.abort("streams")
        drain()
