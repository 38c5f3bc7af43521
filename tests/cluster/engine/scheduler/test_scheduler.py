"""The real scheduler against a fake worker whose tokens depend on what it reads through the block table."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from seriatim.cluster.engine.scheduler.block_pool import BlockPool
from seriatim.cluster.engine.scheduler.scheduler import Scheduler
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.config.worker import Speculation, WorkerConfig
from seriatim.workers.protocol.sampling_params import SamplingParams
from tests.simulator.model import VOCAB, FakeRunner, solo


def make(num_blocks=100, caching=True, windows=(None,), spare=None, **settings):
    spec = SimpleNamespace(vocab_size=VOCAB, table_windows=windows, vision=None, values_per_state=0)
    config = WorkerConfig(None, spec, "float32", 40, **{"block_size": 4, **settings})
    num_blocks = num_blocks if spare is None else config.min_cache_blocks + spare
    return Scheduler(config, num_blocks, "fp", caching), FakeRunner(config)


def request(name, prompt, max_tokens=4, salt=None, **params):
    return EngineRequest(name, (Choice(tuple(prompt), SamplingParams(max_tokens, **params)),), salt)


def drain(scheduler, worker):
    chunks = []
    while plan := scheduler.schedule():
        chunks += scheduler.update_from_output(worker.execute(plan)).chunks
    return chunks


def random_request(draw, name):
    prompt = tuple(
        [draw.randrange(2)] * draw.randrange(12) + draw.choices(range(VOCAB), k=draw.randint(2, 8))
    )
    scored = draw.choice([None, None, 0])
    params = SamplingParams(
        draw.randint(scored is None, 20),
        stop_token_ids=frozenset({draw.randrange(VOCAB)}),
        prompt_logprobs=scored,
    )
    plain = replace(params, prompt_logprobs=None) if draw.random() < 0.7 else params
    choices = (Choice(prompt, plain if noise else params, noise) for noise in range(draw.randint(1, 4)))
    return EngineRequest(
        name,
        tuple(choices),
        priority=draw.choice([0, 0, 0, -1, 1]),
        tenant=draw.choice("aab"),
        is_suspect=draw.random() < 0.1,
    )


def simulate(seed):
    draw = random.Random(seed)
    block_size = draw.choice([1, 3, 4, 16])
    depth = draw.randint(1, 3)
    limits = {"max_num_seqs": draw.choice([1, 3, 16]), "max_num_batched_tokens": draw.choice([1, 5, 64])}
    limits |= {"block_size": block_size, "spare": draw.choice([0, 2, 50])}
    limits |= {"speculation": Speculation("ngram", 1 + seed % 7, 1, 1) if seed % 3 == 0 else None}
    windows = [(None,), (None, draw.randint(1, 12)), (None, 4), (draw.randint(1, 12),)][seed % 4]
    scheduler, worker = make(caching=draw.random() < 0.8, windows=windows, **limits)
    num_blocks = scheduler.pool.num_blocks
    requests = {str(i): random_request(draw, str(i)) for i in range(12)}
    logs = {(name, i): [] for name, r in requests.items() for i in range(len(r.choices))}
    arriving = list(requests)
    finished = {}
    cut = set()
    aborted = set()

    for _ in range(20_000):
        if arriving and draw.random() < 0.4:
            scheduler.add(requests[arriving.pop()])
        name, index = draw.choice(list(logs))
        if draw.random() < 0.02 and name not in arriving:
            cut.add((name, index))
            if draw.random() < 0.5:
                finished |= scheduler.stop_choice(name, index).finished
            else:
                aborted.add(name)
                scheduler.abort(name)
        while len(scheduler.in_flight) < depth and scheduler.schedule(draw.randint(1, 6)):
            pass
        if scheduler.in_flight:
            progress = scheduler.update_from_output(worker.execute(scheduler.in_flight[0]))
            assert not progress.finished.keys() & finished.keys()
            finished |= progress.finished
            for chunk in progress.chunks:
                assert chunk.start == len(logs[chunk.request_id, chunk.choice])
                logs[chunk.request_id, chunk.choice] += chunk.records
        elif not arriving:
            break

    assert (scheduler.pool.num_free, len(scheduler.running), scheduler.num_waiting) == (num_blocks, 0, 0)
    for (name, index), records in logs.items():
        expected = solo(requests[name].choices[index], windows)
        assert records == expected[: len(records)]
        assert name in aborted or finished[name][index] == len(records)
        if name not in aborted and (name, index) not in cut:
            ends = [record.finish is not None for record in records]
            assert ends == [position == len(expected) for position in range(1, len(expected) + 1)]
    return scheduler.num_preemptions


def test_every_stream_equals_its_solo_run_and_no_block_leaks():
    assert sum(simulate(seed) for seed in range(600)) > 600


def test_generated_tokens_are_cached_and_a_salt_keeps_them_apart():
    scheduler, worker = make()
    scheduler.add(request("first", [1, 2, 3], max_tokens=10))
    longer = [1, 2, 3, *(record.token_id for chunk in drain(scheduler, worker) for record in chunk.records)]
    for options, cached in [({}, 12), ({"salt": "s"}, 0), ({"salt": "s"}, 12), ({"prompt_logprobs": 0}, 0)]:
        scheduler.add(request("next", longer, **options))
        assert drain(scheduler, worker)[0].num_cached_tokens == cached


@pytest.mark.parametrize("windows", [(None,), (None, 6)])
@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("budget", [7, 64])
def test_the_choices_of_a_prompt_share_its_prefill(windows, caching, budget):
    scheduler, worker = make(caching=caching, windows=windows, max_num_batched_tokens=budget)
    prompt = (1,) * 30
    params = SamplingParams(8)
    scheduler.add(EngineRequest("r", tuple(Choice(prompt, params, noise) for noise in range(4))))
    plans = []
    while plan := scheduler.schedule():
        plans.append(plan)
        scheduler.update_from_output(worker.execute(plan))
    assert [a.num_computed for plan in plans for a in plan.new_seqs] == [0, 28, 28, 28]
    assert sum(row.num_tokens for plan in plans for row in plan.rows) == 28 + 4 * (2 + 7)
    assert budget < 30 or len(plans[0].new_seqs) == 4, "no choice waits for the first"


def test_a_windowed_table_gives_back_the_blocks_that_it_has_left():
    scheduler, worker = make(windows=(None, 6), max_num_batched_tokens=4)
    scheduler.add(request("a", [1] * 24, max_tokens=15))
    held = []
    while plan := scheduler.schedule():
        held.append(100 - scheduler.pool.num_free)
        scheduler.update_from_output(worker.execute(plan))
    assert (held[0], max(held)) == (6 + 1, 10 + 3)


def test_no_request_is_admitted_past_a_prompt_that_waits_for_blocks():
    scheduler, worker = make(20, windows=(None, 2), max_num_batched_tokens=16)
    for name, length, output in [("old", 16, 20), ("long", 32, 1), ("short", 1, 2)]:
        scheduler.add(request(name, [len(name)] * length, output))
    while scheduler.running or scheduler.num_waiting:
        while len(scheduler.in_flight) < 2 and scheduler.schedule():
            pass
        scheduler.update_from_output(worker.execute(scheduler.in_flight[0]))
    assert scheduler.num_preemptions <= 1


def test_a_hit_falls_back_to_where_the_whole_window_is_still_cached():
    def cached_after_losing(*entries):
        scheduler, worker = make(windows=(None, 6))
        scheduler.add(request("first", [1] * 33, max_tokens=1))
        drain(scheduler, worker)
        for entry in entries:  # Take it as any other sequence would, when it is the oldest.
            scheduler.pool._evictable.move_to_end(worker.states[0][1][1][entry], last=False)
            scheduler.pool._blank.append(scheduler.pool._evict())
        scheduler.add(request("next", [1] * 33, max_tokens=1))
        return drain(scheduler, worker)[0].num_cached_tokens

    losses = [(), (0, 1, 2, 3, 4, 5), (7,), (6,), (6, 4, 2), (6, 4, 2, 0)]
    assert [cached_after_losing(*lost) for lost in losses] == [32, 32, 28, 24, 8, 0]


def order_of_ends(scheduler, worker):
    return [chunk.request_id for chunk in drain(scheduler, worker) if chunk.records[-1].is_last]


def test_the_queue_goes_by_priority_then_resumed_requests_then_arrival():
    scheduler, worker = make(max_num_seqs=1)
    for name, priority in [("late", 5), ("first", 0), ("second", 0), ("resumed", 0), ("urgent", -1)]:
        scheduler.add(replace(request(name, [1]), priority=priority, is_resumed=name == "resumed"))
    assert order_of_ends(scheduler, worker) == ["urgent", "resumed", "first", "second", "late"]


@pytest.mark.parametrize(
    ("limits", "preemptions"),
    [({"max_num_seqs": 1}, 1), ({"spare": 0}, 1), ({"max_num_batched_tokens": 2}, 0)],
)
def test_an_urgent_request_takes_a_place_blocks_or_the_budget_from_a_running_one(limits, preemptions):
    scheduler, worker = make(**limits)
    scheduler.add(request("running", [1] * 30))
    scheduler.update_from_output(worker.execute(scheduler.schedule()))
    scheduler.add(replace(request("urgent", [2] * 20), priority=-1))
    assert order_of_ends(scheduler, worker) == ["urgent", "running"]
    assert scheduler.num_preemptions == preemptions


def test_suspects_run_alone_for_a_while_and_the_others_get_as_many_plans_between():
    scheduler, worker = make()
    scheduler.add(request("plain", [1], 39))
    scheduler.update_from_output(worker.execute(scheduler.schedule()))
    for name in ("a", "b"):
        scheduler.add(replace(request(name, [2], 39), is_suspect=True))
    turns = []
    while plan := scheduler.schedule():
        turns.append((scheduler.quarantined, len(plan.rows)))
        scheduler.update_from_output(worker.execute(plan))
    assert turns[:49] == [("a", 1)] * 16 + [(None, 2)] * 16 + [("b", 1)] * 16 + [(None, 3)]


def test_a_request_that_was_preempted_is_at_the_workers_until_its_plan_is_settled():
    scheduler, worker = make()
    scheduler.add(request("a", [1]))
    plan = scheduler.schedule()
    scheduler.preempt(scheduler.running[0])
    assert scheduler.requests_at_workers() == {"a"}
    scheduler.update_from_output(worker.execute(plan))
    assert scheduler.requests_at_workers() == set()


def test_a_first_token_is_never_held_for_further_passes():
    scheduler, _ = make()
    scheduler.add(request("a", [1], max_tokens=30))
    assert [row.num_passes for row in scheduler.schedule(8).rows] == [1]
    assert [row.num_passes for row in scheduler.schedule(8).rows] == [8]
    scheduler.add(request("b", [1], max_tokens=30))
    assert [row.num_passes for row in scheduler.schedule(8).rows] == [1, 1]


@pytest.mark.parametrize(
    "bad",
    [
        request("r", []),
        request("r", [VOCAB]),
        request("r", [-1]),
        request("r", [1], max_tokens=40),
        request("r", [1], max_tokens=-1),
        request("r", [1], max_tokens=0),
        request("r", [1], temperature=float("nan")),
        request("r", [1], logprobs=VOCAB + 1),
        request("r", [1], logit_bias=((VOCAB, 1.0),)),
        request("r", [1], bad_words=((),)),
        *(
            EngineRequest("r", (Choice((1,), SamplingParams(4), num_records=count, output=output),))
            for count, output in [(4, (1,) * 4), (2, (1,)), (0, (1,)), (-1, ()), (1, (VOCAB,))]
        ),
    ],
)
def test_the_engine_checks_a_request_whoever_made_it(bad):
    scheduler, _ = make()
    with pytest.raises(ValueError, match=r"prompt|must be|holds|no token|resumed"):
        scheduler.add(bad)
    assert scheduler.schedule() is None


def test_the_pool_uses_blank_blocks_first_and_evicts_a_tail_before_its_prefix():
    pool = BlockPool(3)
    head, tail = pool.allocate(2)
    pool.publish(head, b"head")
    pool.publish(tail, b"tail")
    pool.release([head, tail])
    pool.allocate(1)
    assert (pool.find(b"head"), pool.find(b"tail")) == (head, tail)
    assert pool.allocate(1) == [tail]
    assert (pool.find(b"head"), pool.find(b"tail")) == (head, None)


def test_nobody_is_preempted_for_a_slot_that_only_right_drafts_would_need():
    scheduler, _ = make(num_blocks=40, block_size=1, speculation=Speculation("ngram", 3, 1, 1))
    scheduler.add(request("old", [1] * 16, 20))
    scheduler.add(request("young", [2] * 17, 20))
    assert [len(scheduler.schedule().rows) for _ in range(2)] == [2, 2]
    assert scheduler.pool.num_free < 4 and any(each.num_spare for each in scheduler.running.values())
    for _ in range(2):
        scheduler.schedule()
    assert len(scheduler.running) == 2


def test_a_block_in_use_is_not_lost_from_the_cache_when_its_old_twin_goes():
    pool = BlockPool(2)
    old, new = pool.allocate(2)
    pool.publish(old, b"key")
    pool.release([old])
    pool.publish(new, b"key")
    assert (pool.allocate(1), pool.find(b"key")) == ([old], new)
