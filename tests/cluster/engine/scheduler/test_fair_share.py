"""What one client can and cannot take from the others, counted in plans of the real scheduler."""

from collections import Counter
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from seriatim.cluster.engine.scheduler.scheduler import Scheduler
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.sampling_params import SamplingParams
from tests.simulator.model import VOCAB, FakeRunner, solo

FEW_PLANS = 3  # Two are in flight when it arrives.


def request(name, length=6, n=1, prompts=1, max_tokens=200, tenant="", priority=0, **params):
    params = SamplingParams(max_tokens, **params)
    heads = [[hash((name, index, digit)) % VOCAB for digit in range(6)] for index in range(prompts)]
    texts = [tuple((head * length)[:length]) for head in heads]
    choices = tuple(Choice(text, params, noise) for text in texts for noise in range(n))
    return EngineRequest(str(name), choices, priority=priority, tenant=tenant)


class Engine:
    def __init__(self, max_num_seqs=32, budget=64, num_blocks=2000):
        spec = SimpleNamespace(vocab_size=VOCAB, table_windows=(None,), vision=None, values_per_state=0)
        config = WorkerConfig(None, spec, "float32", 1000, max_num_seqs, budget, block_size=4)
        self.scheduler = Scheduler(config, num_blocks, "fp")
        self._runner = FakeRunner(config)
        self.records = {}

    def step(self, times=1):
        for _ in range(times):
            while len(self.scheduler.in_flight) < 2 and self.scheduler.schedule():
                pass
            for chunk in self.scheduler.update_from_output(
                self._runner.execute(self.scheduler.in_flight[0])
            ).chunks:
                self.records.setdefault((chunk.request_id, chunk.choice), []).extend(chunk.records)

    def plans_until_first_token(self, probe, meanwhile=lambda: None):
        self.scheduler.add(probe)
        for plans in range(1, 100):
            meanwhile()
            self.step()
            if records := self.records.get((probe.request_id, 0)):
                assert records == solo(probe.choices[0], (None,))[: len(records)]
                return plans
        return None

    def running_by(self, field):
        return Counter(getattr(each.request, field) for each in self.scheduler.running.values())


GREEDY = {
    "many choices": [request(0, n=1024)],
    "many prompts": [request(0, length=40, prompts=1024)],
    "prompts that fill the cache": [request(0, length=790, prompts=64)],
    "urgent choices": [request(0, n=1024, priority=-(2**63))],
    "a long scored prompt": [request(0, length=990, max_tokens=1, prompt_logprobs=0)],
    "more large requests than sequences": [request(index, n=64) for index in range(40)],
    "another key's queue": [request(index, length=300, tenant="other", priority=-1) for index in range(200)],
}


@pytest.mark.parametrize("limits", [{}, {"max_num_seqs": 4}, {"num_blocks": 400}], ids=str)
@pytest.mark.parametrize("load", GREEDY)
def test_a_small_request_starts_within_a_few_plans(load, limits):
    engine = Engine(**limits)
    for each in GREEDY[load]:
        engine.scheduler.add(each)
    for probe in range(3):
        engine.step(2)
        assert engine.plans_until_first_token(request(-1 - probe, max_tokens=1)) <= FEW_PLANS


@pytest.mark.parametrize("max_num_seqs", [2, 32])
def test_and_so_it_does_in_a_steady_flow_of_urgent_ones(max_num_seqs):
    engine = Engine(max_num_seqs)
    names = count()

    def flow():
        for _ in range(10):
            engine.scheduler.add(request(next(names), max_tokens=20, priority=-1))

    for _ in range(10):
        flow()
        engine.step()
    assert engine.plans_until_first_token(request(-1), flow) <= FEW_PLANS


def test_urgent_requests_get_all_but_an_eighth_of_the_sequences():
    engine = Engine()
    for index in range(80):
        engine.scheduler.add(request(index, priority=-(index >= 40)))
        engine.step()
    engine.step(5)
    assert engine.running_by("priority") == {-1: 28, 0: 4}


def test_keys_share_the_sequences_equally_whatever_their_priorities_and_requests():
    engine = Engine()
    for index in range(60):
        engine.scheduler.add(request(index, tenant="many", priority=-5))
    engine.step(10)
    engine.scheduler.add(request(-1, n=100, tenant="one"))
    engine.step(20)
    assert engine.running_by("tenant") == {"many": 16, "one": 16}


def test_large_requests_share_the_sequences_equally():
    engine = Engine()
    for name in range(4):
        engine.scheduler.add(request(name, n=100))
        engine.step(15)
    assert set(engine.running_by("request_id").values()) == {8}


def test_keys_share_the_budget_for_prompts_equally():
    engine = Engine()
    for index in range(5):
        engine.scheduler.add(request(index, length=700, tenant="many" if index else "one"))
    tokens = Counter()
    for row in engine.scheduler.schedule().rows:
        tokens[engine.scheduler.running[row.sequence].request.tenant] += row.num_tokens
    assert tokens == {"one": 32, "many": 32}


def test_equal_requests_are_served_in_order_whole_and_with_no_preemption():
    engine = Engine()
    for index in range(50):
        engine.scheduler.add(request(index, n=2, max_tokens=20))
    engine.step(10)
    assert engine.running_by("request_id") == dict.fromkeys(map(str, range(16)), 2)
    while engine.scheduler.running or engine.scheduler.num_waiting:
        engine.step()
    assert engine.scheduler.num_preemptions == 0


def test_a_burst_with_one_prefix_computes_it_once():
    engine = Engine()
    for index in range(8):
        engine.scheduler.add(replace(request(0, length=500, max_tokens=30), request_id=str(index)))
    engine.step(15)
    hits = [each.num_cached_tokens for each in engine.scheduler.running.values()]
    assert len(hits) == 8
    assert min(hits[1:]) >= 500 - 2 * 64  # Two plans' worth may not have been committed.


def test_one_keys_prompt_is_not_in_anothers_cache():
    def cached(tenant):
        engine.scheduler.add(request(0, length=41, max_tokens=1, tenant=tenant))
        (new_seq,) = engine.scheduler.schedule().new_seqs
        engine.step()
        return new_seq.num_computed

    engine = Engine()
    assert [cached(tenant) for tenant in "abab"] == [0, 0, 40, 40]
