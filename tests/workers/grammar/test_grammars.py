"""A grammar that is too slow, as ranks and the side thread see it."""

import dataclasses
import threading
from unittest import mock

import torch

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.grammar.matcher import GrammarFailure, GrammarFilter
from seriatim.workers.grammar.side_thread import SideThread
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.model_runner import ModelRunner
from tests.support import simulated_gpu
from tests.support.grammars import Compiled
from tests.support.ranks import on_ranks


def test_ranks_stay_in_step_when_one_alone_gives_up_on_a_grammar(tiny):
    config = open_checkpoint(
        Settings(model=str(tiny), device="cuda", max_model_len=32, max_num_seqs=2)
    ).config
    grammar = Compiled("a{20}", "regex").compiled
    params = SamplingParams(9, ignore_eos=True)
    constrained = dataclasses.replace(params, grammar=grammar.key)
    requests = [
        EngineRequest("slow", (Choice((5,), constrained),), grammar=grammar),
        EngineRequest("plain", (Choice((6,), params),)),
    ]
    narrow = GrammarFilter._narrow
    own = threading.local()

    def narrow_or_fail(self, fresh, mask):
        narrow(self, fresh, mask)
        if own.rank == 1 and self._num_taken == 3:
            raise GrammarFailure

    def generate(group):
        own.rank = group.rank
        gpu = Gpu(torch.bfloat16, group.rank)
        runner = ModelRunner(config, gpu, group.over_nccl(gpu))
        runner.allocate_cache(4)
        with runner.communicator.watched(60):
            logs = LocalEngine(runner, max_passes=4).generate(requests)
        simulated_gpu.stop()
        return [[record.token_id for record in logs[name][0]] for name in ("slow", "plain")]

    with (
        simulated_gpu.installed(cpu_kernels=True),
        mock.patch.object(GrammarFilter, "_narrow", narrow_or_fail),
    ):
        first, second = on_ranks(2, generate)
    assert first == second
    assert (first[0], len(first[1])) == ([*b"aaa", -1], 9)


def test_a_call_that_overruns_is_left_behind_and_holds_up_only_its_owner():
    def spin():
        while not released.is_set():
            pass

    side = SideThread()
    released = threading.Event()
    ran = []
    try:
        assert not side.run("slow", spin, 0.01)
        assert [side.run(owner, lambda: ran.append(1), 9) for owner in ("slow", "other")] == [False, True]
    finally:
        released.set()
    assert ran == [1]
