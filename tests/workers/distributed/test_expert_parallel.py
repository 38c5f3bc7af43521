"""Ranks as threads, which makes many layouts cheap. tests/system has them as real actors."""

import dataclasses
import functools
import random

import pytest

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.gpu import GpuStartup
from tests.support import simulated_gpu
from tests.support.ranks import on_ranks

_TEXT = tuple(random.Random(0).choices(range(360), k=150))
# The first step has more rows than are gathered whole, and no number of ranks here divides them.
REQUESTS = [
    EngineRequest(
        str(size), (Choice(_TEXT[:size], SamplingParams(5, seed=size, temperature=1.0, logprobs=2)),)
    )
    for size in (150, 1, 40)
]


def config_of(model, **settings):
    return open_checkpoint(Settings(model=str(model), max_model_len=160, max_num_seqs=4, **settings)).config


def answers(runner):
    engine = LocalEngine(runner, max_passes=3)
    return [repr(engine.generate(REQUESTS)) for _ in ("cold", "warm")]


def on_the_cpu(config, communicator):
    runner = ModelRunner(config, Host(CpuKernels()), communicator)
    runner.allocate_cache(40)
    return answers(runner)


@functools.cache
def alone(model):
    cold, warm = on_the_cpu(config_of(model), SingleRank())
    assert cold == warm
    assert "failure=None" in cold
    return [cold, warm]


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("spread", [False, True], ids=["by column", "by expert"])
@pytest.mark.parametrize(
    "family", ["gpt-oss", "gpt-oss, MXFP4", "qwen3-moe", "granite-moe", "qwen3-moe, GPTQ"]
)
def test_any_number_of_ranks_gives_the_same_bytes(checkpoint, family, spread, ranks):
    config = config_of(checkpoint(family), enable_expert_parallel=spread)
    assert (
        on_ranks(ranks, lambda group: on_the_cpu(config, group.over_gloo()))
        == [alone(checkpoint(family))] * ranks
    )


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("family", ["qwen2, GPTQ", "qwen2, GPTQ with desc_act"])
def test_shards_may_cut_a_word_of_zero_points(checkpoint, family, ranks):
    config = config_of(checkpoint(family))
    assert (
        on_ranks(ranks, lambda group: on_the_cpu(config, group.over_gloo()))
        == [alone(checkpoint(family))] * ranks
    )


def test_spread_experts_replay_in_graphs_and_the_host_never_waits(checkpoint):
    """The simulated GPU refuses a wait during a capture, and a replay repeats only what was queued."""
    model = checkpoint("gpt-oss, MXFP4")
    config = dataclasses.replace(config_of(model, enable_expert_parallel=True, device="cuda"), num_blocks=40)

    def rank(group):
        startup = GpuStartup(config, group, group.rank)
        try:
            startup.allocate_cache(startup.count_blocks())
            before = simulated_gpu.current().num_replays
            return answers(startup.runner), simulated_gpu.current().num_replays > before
        finally:
            simulated_gpu.stop()

    expected = alone(model)
    with simulated_gpu.installed(cpu_kernels=True):
        assert on_ranks(3, rank) == [(expected, True)] * 3
