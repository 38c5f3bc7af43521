"""Restarts, redeploys, scaling and overload on real Ray. Each test starts an application of its own."""

import asyncio
import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from ray import serve

from tests.support.client import COMPLETIONS
from tests.support.in_process import InProcess
from tests.support.load import LIMITS, MIXED, Load, undisturbed
from tests.support.on_ray import App, descendants, is_gone, last_event_after, num_ready, wait_until
from tests.support.pictures import picture, showing
from tests.system import matrix

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def no_earlier_workers(cluster):
    wait_until(lambda: not descendants("ray::Worker"), "earlier tests' workers are gone")


def wait_until_busy(app):
    wait_until(lambda: sum(status.num_running for status in app.statuses().values()) > 3, "it is busy")


@pytest.mark.parametrize("harm", ["kill", "suspend"])
def test_with_one_engine_streams_wait_for_all_its_ranks_to_be_replaced(cluster, tiny, harm):
    with App(cluster, "lone", tiny, tensor_parallel_size=2, health_timeout_s=5, **LIMITS) as app:
        workers = descendants("ray::Worker")
        with Load(app, undisturbed(tiny)) as load:
            wait_until_busy(app)
            getattr(workers[1], harm)()
            wait_until(lambda: app.get("/health").status_code == 503, "health tells of it")
        assert set(load.outcomes) == {"whole"} and app.status().num_resumed
        assert all(map(is_gone, workers))


def test_streams_with_images_are_encoded_again_on_the_next_engine(cluster, checkpoint):
    model = checkpoint("qwen2.5-vl")
    long = matrix.IMAGE_REQUESTS["image, long output"] | {"max_tokens": 300}
    requests = matrix.IMAGE_REQUESTS | {"two": long | {"messages": showing(picture(5), picture(6)), "n": 2}}
    expected = matrix.alone(InProcess(model, **LIMITS, **matrix.PLAIN), requests)
    with App(cluster, "seeing", model, **LIMITS) as app:
        with Load(app, expected, requests) as load:
            wait_until(lambda: load.outcomes.total() > len(requests), "every image is encoded")
            wait_until_busy(app)
            descendants("ray::Worker")[0].kill()
        assert set(load.outcomes) == {"whole"} and app.status().num_resumed


def test_a_step_that_outlasts_both_timeouts_is_not_a_failure(cluster, smollm2):
    settings = {"health_timeout_s": 2, "step_timeout_s": 3, "max_num_batched_tokens": 4096}
    with App(cluster, "busy", smollm2, max_model_len=4096, threads_per_worker=1, **settings) as app:
        workers = descendants("ray::Worker")
        started = time.monotonic()
        app.ask({"prompt": [5] * 4000, "max_tokens": 1})
        if time.monotonic() - started < 5:
            pytest.skip("this machine is too fast for the step to outlast them")
        assert descendants("ray::Worker") == workers


def test_a_request_that_keeps_killing_workers_is_refused_at_the_third(cluster, tiny):
    def kill_whenever_it_runs():
        for _ in range(3):
            wait_until(lambda: num_ready(app) and app.status().num_running, "it runs")
            (worker,) = descendants("ray::Worker")
            worker.kill()
            wait_until(lambda: not num_ready(app), "the engine has failed")

    # Its prompt is so slow that it is still quarantined when the test gets to it.
    with App(cluster, "poison", tiny, max_num_batched_tokens=1) as app, ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_whenever_it_runs)
        response = app.post({"prompt": [5] * 4000, "max_tokens": 1})
        killing.result()
        assert (response.status_code, response.json()["error"]["code"]) == (500, "request_fails_engines")
        assert app.ask({"prompt": [5]})["choices"]


def test_a_dead_ingress_drops_only_its_own_connections(cluster, tiny):
    with App(cluster, "doors", tiny, api_server_count=2, **LIMITS) as app:
        wait_until(lambda: len(descendants("ray::OrderedOutput")) == 2, "both are up")
        body = {"prompt": [5], "max_tokens": 600, "ignore_eos": True, "seed": 1, "n": 4}
        requests = dict.fromkeys(range(24), body)
        with Load(app, dict.fromkeys(requests, matrix.essence(app.ask(body))), requests, warm=False) as load:
            wait_until(lambda: app.status().num_running == 4 * 24, "all are running")
            time.sleep(0.5)
            load.finish()
            descendants("ray::ServeReplica:doors:Ingress")[0].kill()
        assert set(load.outcomes) == {"whole", "cut"} and load.outcomes.total() == 24
        wait_until(lambda: app.status().num_used_blocks == 0, "its work is freed")


def test_engines_follow_the_load_and_one_that_leaves_hands_over_its_streams(cluster, tiny):
    scaling = {"max_replicas": 2, "target_ongoing_requests": 6, "look_back_period_s": 12}
    scaling |= {"upscale_delay_s": 1, "downscale_delay_s": 5}
    expected = undisturbed(tiny)
    with App(cluster, "scaling", tiny, autoscaling_config=scaling, shutdown_timeout=0, **LIMITS) as app:
        few = {name: MIXED[name] for name in ("choices", "long output", "regex")}
        with Load(app, expected, few) as steady:
            with Load(app, expected) as peak:
                wait_until(lambda: num_ready(app) == 2, "a second engine has come", 180)
            wait_until(lambda: num_ready(app) == 1, "it has gone again", 180)
        assert set(steady.outcomes) == set(peak.outcomes) == {"whole"}


def test_a_redeploy_loses_no_stream(cluster, tiny):
    with App(cluster, "rolling", tiny, shutdown_timeout=60, **LIMITS) as app:
        old = descendants("ray::ServeReplica:rolling")
        with Load(app, undisturbed(tiny)) as load:
            app.deploy(tiny, block_size=8, **LIMITS)
            wait_until(lambda: all(map(is_gone, old)), "the old replicas are gone")
        assert set(load.outcomes) == {"whole"}


def test_workers_that_die_in_a_redeploy_are_still_replaced(cluster, tiny):
    with App(cluster, "rough", tiny, shutdown_timeout=1, **LIMITS) as app, ThreadPoolExecutor(1) as pool:
        seen = descendants("ray::Worker")
        expected = app.ask({"prompt": [5], "seed": 1})["choices"]
        deploying = pool.submit(app.deploy, tiny, block_size=8, **LIMITS)
        (new,) = wait_until(lambda: set(descendants("ray::Worker")) - set(seen), "a new worker has started")
        new.kill()
        deploying.result()
        app.wait_until_healthy()
        assert app.ask({"prompt": [5], "seed": 1})["choices"] == expected


def test_a_stream_that_outlasts_a_deletion_ends_with_an_error(cluster, tiny):
    with App(cluster, "deleted", tiny, shutdown_timeout=1) as app:
        event = last_event_after(app, lambda: serve.delete(app.name, _blocking=False))
    assert event["error"]["message"] == "the server is shutting down"


@pytest.mark.parametrize(
    "settings", [{}, {"max_open_requests": 100}, {"max_queued_seqs": 20, "max_num_seqs": 4}]
)
def test_a_burst_of_2000_is_served_or_told_429_and_restarts_nothing(cluster, tiny, settings):
    body = {"prompt": [5], "max_tokens": 16, "ignore_eos": True, "seed": 1}

    async def one(session):
        async with session.post(app.url + COMPLETIONS, json=body) as response:
            if response.status == 200:
                return (await response.json())["choices"] == expected
            return response.status, response.headers.get("Retry-After")

    async def burst():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return Counter(await asyncio.gather(*(one(session) for _ in range(2000))))

    with App(cluster, "burst", tiny, **settings) as app:
        titles = ("ray::ServeReplica:burst", "ray::Worker", "ray::OrderedOutput")
        expected = app.ask(body)["choices"]
        processes = descendants(titles)
        print(outcomes := asyncio.run(burst()))
        assert set(outcomes) == ({True, (429, "1")} if settings else {True})
        assert descendants(titles) == processes and not app.status().num_resumed


def test_a_reader_who_stops_is_cut_off_and_stalls_nobody(cluster, tiny):
    body = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "n": 1000, "logprobs": 5, "stream": True}
    with App(cluster, "slow", tiny, max_num_seqs=1024) as app, socket.socket() as connection:
        connection.connect(("127.0.0.1", cluster.port))
        head = f"POST /slow{COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(json.dumps(body))}"
        connection.sendall(f"{head}\r\n\r\n{json.dumps(body)}".encode())
        wait_until_busy(app)
        assert app.ask({"prompt": [5], "max_tokens": 2}, stream=True)["choices"]
        wait_until(lambda: not app.status().num_running, "the request is freed")
        assert not connection.makefile("rb").read().endswith(b"0\r\n\r\n")
