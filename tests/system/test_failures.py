"""Two engines on two Ray nodes. Whatever dies or freezes, every stream equals its undisturbed run."""

import contextlib

import httpx
import psutil
import pytest

from seriatim.cluster import Handle
from tests.support.client import Client, collect, collected
from tests.support.load import LIMITS, Load, undisturbed
from tests.support.metrics import Scrape
from tests.support.on_ray import (
    App,
    descendants,
    is_gone,
    listeners,
    num_ready,
    second_node,
    signal_all,
    wait_until,
)
from tests.support.resuming import as_response, read_through
from tests.system.matrix import essence

ENGINE, INGRESS = (f"ray::ServeReplica:failing:{name}" for name in ("Engine", "Ingress"))
ENDLESS = {"prompt": [5], "max_tokens": 600, "ignore_eos": True, "n": 1000, "stream": True}
UNSEEDED = {"prompt": [5], "max_tokens": 400, "ignore_eos": True, "n": 20, "return_token_ids": True}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
KEY = "a key with spaces"


@pytest.fixture(scope="module")
def node(cluster, tmp_path_factory):
    wait_until(lambda: not descendants("ray::Worker"), "earlier tests' workers are gone")
    with second_node(cluster.address, tmp_path_factory.mktemp("node")) as process:
        yield process


@pytest.fixture(scope="module")
def app(cluster, node, tiny):
    settings = {
        "data_parallel_size": 2,
        "max_replicas_per_node": 1,
        "threads_per_worker": 1,
        "health_timeout_s": 6,
        "shutdown_timeout": 2,
    }
    with App(cluster, "failing", tiny, api_key=KEY, max_num_seqs=32, **LIMITS, **settings) as deployed:
        # /health says 200 with one engine, and the ingress may first hear from the other a beat later.
        wait_until(lambda: num_ready(deployed) == 2, "both engines are ready")
        yield deployed


def hold_while_busy(app):
    """Stop the workers at a moment when both engines are in the middle of a stream, and return them.

    That both are running is not enough: that first holds just as a request starts, with no token yet.
    """
    workers = descendants("ray::Worker")
    for worker in workers:
        worker.suspend()
    if [each.longest_output >= 4 for each in app.statuses().values()] == [True, True]:
        return workers
    for worker in workers:
        worker.resume()
    return []


@contextlib.contextmanager
def surviving(app, tiny):
    """The block does its harm under load. Some stream has to have been taken up in its middle."""
    wait_until(lambda: num_ready(app) == 2, "both engines are ready")
    before = {name: status.num_resumed for name, status in app.statuses().items()}
    failovers = Scrape(app)("seriatim_failovers_total")
    with Load(app, undisturbed(tiny)) as load:
        held = wait_until(lambda: hold_while_busy(app), "both are busy")
        try:
            yield held
        finally:
            for worker in held:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.resume()
    assert set(load.outcomes) == {"whole"}
    assert Scrape(app)("seriatim_failovers_total") > failovers
    assert any(status.num_resumed > before.get(name, 0) for name, status in app.statuses().items())


def test_each_node_has_an_engine_and_its_worker(app, node):
    assert [len(descendants(title, node.pid)) for title in (ENGINE, "ray::Worker", INGRESS)] == [1, 1, 0]
    assert {address.is_loopback for address in listeners(descendants("", node.pid))} == {True}
    assert app.get("/health").json() == {"ready_engines": 2, "unready_engines": 0}


def test_the_key_guards_every_route_under_a_prefix_but_health(app):
    stranger = Client(app.url)
    assert [stranger.get(path).status_code for path in ("/health", "/v1/models", "/docs")] == [200, 401, 401]
    assert app.get("/v1/models").status_code == 200


def test_a_prompt_goes_back_to_the_engine_that_holds_it(app):
    before = {name: status.num_prompts for name, status in app.statuses().items()}
    for turn in range(3):
        for first in (7, 8, 9):  # An odd number, which taking turns would spread over both.
            usage = app.ask({"prompt": [first] * 200 + [turn + 3], "max_tokens": 1})["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == (192 if turn else 0)
    assert sorted(each.value for each in Scrape(app).matching("vllm:prompt_tokens_total")) == [
        3 * 201,
        6 * 201,
    ]
    assert sorted(status.num_prompts - before[name] for name, status in app.statuses().items()) == [3, 6]


@pytest.mark.parametrize(
    ("title", "harm"),
    [
        ("ray::OrderedOutput", "kill"),
        pytest.param("ray::OrderedOutput", "suspend", marks=pytest.mark.long),
        ("ray::Worker", "kill"),
        ("ray::Worker", "suspend"),
        pytest.param(ENGINE, "kill", marks=pytest.mark.long),
        pytest.param(ENGINE, "suspend", marks=pytest.mark.long),
    ],
)
def test_streams_survive_the_loss_of_a_process(app, tiny, title, harm):
    with surviving(app, tiny) as held:
        victim = descendants(title)[0]
        if victim in held:
            held.remove(victim)
        getattr(victim, harm)()
    wait_until(lambda: is_gone(victim), "it has been ended")


def test_a_dead_ingress_frees_its_running_and_queued_work(app):
    wait_until(lambda: num_ready(app) == 2, "both engines are ready")
    options = {"json": ENDLESS, "headers": app.headers, "trust_env": False, "timeout": 60}
    with httpx.stream("POST", f"{app.url}/v1/completions", **options) as response:
        assert any(status.num_waiting for status in app.statuses().values())
        descendants(INGRESS)[0].kill()
        with pytest.raises(httpx.RemoteProtocolError):  # It must not look like a stream's end.
            response.read()

    def load():
        return [
            (each.num_running, each.num_waiting, each.num_used_blocks) for each in app.statuses().values()
        ]

    wait_until(lambda: load() == [(0, 0, 0)] * 2, "the engines have let go", 30)


@pytest.mark.parametrize("title", ["ray::ProxyActor", pytest.param(INGRESS, marks=pytest.mark.long)])
def test_a_client_resumes_after_the_loss_of_what_held_its_connection(app, title):
    wait_until(lambda: num_ready(app) == 2, "both engines are ready")
    blocks = read_through(app, UNSEEDED | STREAMED, lambda: descendants(title)[0].kill())
    resumed = collected(as_response(UNSEEDED, blocks))
    assert essence(resumed) == essence(app.ask(UNSEEDED | {"seed": resumed["seed"]}))


def test_the_handle_resumes_by_itself(app):
    wait_until(lambda: num_ready(app) == 2, "both engines are ready")
    handle = Handle(app.handle)
    whole = handle.completions.remote(UNSEEDED)
    stream = handle.options(stream=True).completions_stream.remote(UNSEEDED | STREAMED)
    chunks = [next(stream) for _ in range(5)]
    descendants(INGRESS)[0].kill()
    chunks += stream
    assert len({chunk.id for chunk in chunks}) == 1
    resumed = collect(chunk.model_dump(exclude_unset=True) for chunk in chunks)
    app.wait_until_healthy()
    assert essence(resumed) == essence(app.ask(UNSEEDED | {"seed": resumed["seed"]}))
    assert whole.result().usage.completion_tokens == 20 * 400


def test_a_greedy_client_keeps_nobody_waiting_for_its_end(app):
    wait_until(lambda: num_ready(app) == 2, "both engines are ready")
    options = {"json": ENDLESS | {"priority": -1}, "headers": app.headers, "trust_env": False, "timeout": 60}
    url = f"{app.url}/v1/completions"
    with httpx.stream("POST", url, **options), httpx.stream("POST", url, **options):
        assert app.ask({"prompt": [6], "max_tokens": 1})["choices"]
        assert [status.num_waiting > 500 for status in app.statuses().values()] == [True, True]
    wait_until(lambda: not any(each.num_running for each in app.statuses().values()), "it is freed")


def test_streams_survive_the_loss_of_a_node(app, tiny, node):
    with surviving(app, tiny):
        assert descendants("ray::Worker", node.pid)
        signal_all(node, "kill")
