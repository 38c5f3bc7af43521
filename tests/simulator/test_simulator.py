import inspect
import os
import re
import subprocess
import sys
import textwrap
from collections import Counter

import pytest

from seriatim.cluster.api.common.event_ids import StreamCursor
from seriatim.cluster.client.failover import Failover
from seriatim.cluster.client.resumable_request import ResumableRequest
from seriatim.cluster.client.routing.router import EngineRouter
from seriatim.cluster.control.members import Members
from seriatim.cluster.engine.control import EngineControl
from seriatim.cluster.engine.executor import health
from seriatim.cluster.engine.scheduler.adapter_slots import AdapterSlots
from seriatim.cluster.engine.scheduler.block_pool import BlockPool
from seriatim.cluster.engine.scheduler.block_table import BlockTable
from seriatim.cluster.engine.scheduler.scheduler import Scheduler
from seriatim.cluster.engine.scheduler.sequence import Sequence
from seriatim.cluster.output import reorder
from seriatim.cluster.output.receiver import Receiver
from seriatim.cluster.text.output_processor import OutputProcessor
from seriatim.workers.runner.sequence_states import SequenceState
from tests.simulator.__main__ import outcome_of
from tests.simulator.faults import FAULTS, TRAINER_FAULTS
from tests.simulator.world import World
from tests.support.on_ray import ROOT

QUICK = range(400)
# Each is a function of the real code, a piece of its source, and what to write in its place.
PLANTED = {
    "a resumed choice forgets its output": (Sequence.tokens.func, ", *self.choice.output", ""),
    "the repeated record is sent on": (Failover.accept, "chunk.records[num_repeats:]", "chunk.records"),
    "cached tokens count the replay": (Failover.accept, "=log.num_cached_tokens", "=chunk.num_cached_tokens"),
    "a stream moves to other weights": (
        EngineRouter._able,
        "fingerprint in (None, replica.fingerprint)",
        "True",
    ),
    "a killer never runs alone": (Failover.resubmission, ">= STRIKES_TO_RUN_ALONE", "> 99"),
    "others run during a quarantine": (Scheduler._outline, "first if self._quarantine.current else ", ""),
    "a frozen engine is waited for": (EngineRouter._count_beat, "replica.give_up(reason)", "pass"),
    "a busy engine is given up": (health.watch, "pulse.result() != last_count or ", ""),
    "a frozen output actor is waited for": (Receiver._watch, "+= 1", "+= 0"),
    "a lost message is waited for": (ResumableRequest._attempt, "_SHORTFALL *", "999 *"),
    "chunks are released past a gap": (
        reorder._Log.add,
        "early.setdefault(position,",
        "early.setdefault(self.end,",
    ),
    "an attempt is never closed": (
        Receiver.line.__wrapped__,
        'self._tell_once_open(line, "close")',
        "asyncio.sleep(0)",
    ),
    "a stale result is committed": (Scheduler.update_from_output, " or sequence.epoch != outcome.epoch", ""),
    "a block is cached before it is full": (BlockTable.settle, "_published < num", "_published <= num"),
    "an evicted block is still found": (
        BlockPool._evict,
        "del self._by_key[self._key_of.pop(block)]",
        "pass",
    ),
    "blocks leak": (BlockTable.release, "self.held", "self.held[:6]"),
    "an image is left out of a block's key": (
        Sequence.block_key,
        "if start <= span.start < stop",
        "if False",
    ),
    "a wrong draft is accepted": (SequenceState.accept_draft, " or self.draft[0] != self.tokens[-1]", ""),
    "a resumed stream repeats an event": (StreamCursor.advance, "<= sent", "< sent"),
    "drafts outrun their slots": (Scheduler._row, "spare = 0", "pass"),
    "drafts in flight take no blocks": (Scheduler._reserve, " + sequence.num_spare", ""),
    "an update keeps the old cache": (
        EngineControl.apply,
        "resets_cache = is_new or",
        "resets_cache = is_new and",
    ),
    "a pause is answered before it holds": (Members.change, "await self.applied()", "pass"),
    "an adapter's slot is taken while it runs": (
        AdapterSlots.arrange,
        "not self._num_running[each] and ",
        "",
    ),
    "an adapter is left out of a block's key": (Scheduler._root_key, "request.adapter_key", "None"),
    "a choice's early chunks are lost": (
        OutputProcessor.feed,
        "self._followers[scorer][index].append(chunk)",
        "pass",
    ),
}


def test_the_quick_set_passes_and_meets_every_fault():
    counts = sum((World(seed).run().counts for seed in QUICK), Counter())
    endings = {
        "resumed",
        "reconnected",
        "suspects",
        "preemptions",
        "drafts",
        "mixed",
        "rate_limit_exceeded",
        "request_fails_engines",
        "too_many_failovers",
    }
    assert endings | {fault.__name__ for fault in FAULTS + TRAINER_FAULTS} <= set(counts)


def test_a_seed_replays_the_same_in_another_process():
    command = [sys.executable, "-m", "tests.simulator", "--seed", "1470"]
    env = {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | env, text=True).splitlines()
    assert printed[2:] == [*World(1470).run().trace, "Seed 1470 passes."]
    assert len(printed) > 30


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    function, right, wrong = PLANTED[bug]
    source = textwrap.dedent(inspect.getsource(function))
    made = {}
    assert source.count(right) == 1
    exec(re.sub(r"^@.*\n", "", source).replace(right, wrong), function.__globals__, made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)
    caught = next((seed for seed in QUICK if outcome_of(seed)[2]), None)
    assert caught is not None
    print(caught, outcome_of(caught)[2])
    monkeypatch.undo()
    assert outcome_of(caught)[2] is None
