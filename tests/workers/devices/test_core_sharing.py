from types import SimpleNamespace

import pytest

from seriatim.workers.devices import core_sharing


@pytest.mark.parametrize(("num_others", "idle_s", "share"), [(0, 0, 0), (1, 0, 0.6), (1, 1, 0)])
def test_steps_pause_only_for_an_encoder_that_has_had_no_idle_time(monkeypatch, num_others, idle_s, share):
    clock = SimpleNamespace(now=0.0, slept=0.0)

    def sleep(seconds):
        clock.now += seconds
        clock.slept += seconds

    monkeypatch.setattr(core_sharing, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    turns = core_sharing.CoreSharing()
    turns.num_others = num_others
    for _ in range(1000):
        with turns.taken():
            clock.now += 0.011
        clock.now += idle_s
    assert clock.slept / 11 == pytest.approx(share, abs=0.01)
