"""When a process dies or freezes, a stream ends with an explicit error and the server comes back."""

import pytest

from tests.support.on_ray import App, descendants, is_gone, last_event_after, wait_until

PROBE = {"prompt": [5], "seed": 1, "logprobs": 1}


@pytest.fixture(scope="module")
def app(cluster, tiny):
    wait_until(lambda: not descendants("ray::Worker"), "earlier tests' workers are gone")
    with App(cluster, "failing", tiny, tensor_parallel_size=2, max_num_seqs=4, step_timeout_s=10) as deployed:
        yield deployed


def check_recovery(app, workers, expected):
    wait_until(lambda: all(map(is_gone, workers)), "every rank is gone")
    app.wait_until_healthy()
    assert app.ask(PROBE)["choices"] == expected


def test_health_fails_when_an_idle_worker_dies(app):
    workers, expected = descendants("ray::Worker"), app.ask(PROBE)["choices"]
    workers[1].kill()
    wait_until(lambda: is_gone(workers[1]), "it is dead")
    assert app.get("/health").status_code == 503
    check_recovery(app, workers, expected)


@pytest.mark.parametrize(
    ("title", "harm"),
    [("Worker", "kill"), ("Worker", "suspend"), ("ServeReplica:failing:Engine", "kill")],
)
def test_a_stream_ends_with_an_error_and_every_rank_is_replaced(app, title, harm):
    workers, expected = descendants("ray::Worker"), app.ask(PROBE)["choices"]
    event = last_event_after(app, getattr(descendants(f"ray::{title}")[-1], harm))
    assert event["error"]["code"] == "engine_unavailable"
    assert "Traceback" not in event["error"]["message"]
    check_recovery(app, workers, expected)


def test_every_token_passes_through_an_output_actor_which_is_replaced_if_it_dies(app):
    (actor,), expected = descendants("ray::OrderedOutput"), app.ask(PROBE)["choices"]
    assert "output actor" in last_event_after(app, actor.kill)["error"]["message"]
    wait_until(lambda: app.status().num_running == 0, "the engine has let go")
    assert app.ask(PROBE)["choices"] == expected
