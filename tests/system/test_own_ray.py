"""On a Ray of the user's own, with a fault-tolerant head."""

import http.client
import json
import socket

import httpx
import pytest

from tests.support.client import COMPLETIONS, Client, collected
from tests.support.metrics import Scrape
from tests.support.on_ray import descendants, is_gone, signal_all, wait_until
from tests.support.own_ray import OwnRay, is_listening
from tests.support.resuming import as_response
from tests.support.tripwire import Tripwire
from tests.system.matrix import essence
from tests.system.test_connections import BODY, JAVA

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def own(tiny, tmp_path_factory):
    tripwire = Tripwire(tmp_path_factory.mktemp("tripwire"))
    with OwnRay(tmp_path_factory.mktemp("ray"), tripwire.env) as cluster:
        cluster.start()
        cluster.deploy(model=str(tiny), device="cpu", ingress_on_head=False, threads_per_worker=1)
        cluster.client = Client(f"http://127.0.0.1:{cluster.worker_port}")
        wait_until(lambda: is_listening(cluster.worker_port), "the worker node has a proxy")
        wait_until(lambda: cluster.client.get("/health").status_code == 200, "it is healthy")
        yield cluster
    tripwire.check()


def answers_an_offer_to_upgrade(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", COMPLETIONS, json.dumps(BODY), JAVA)
    return connection.getresponse().status == 200


def test_with_no_variable_set_a_reader_who_stops_is_cut_off(own):
    wait_until(lambda: answers_an_offer_to_upgrade(own.worker_port), "the proxy is guarded")
    body = json.dumps(
        BODY | {"max_tokens": 1000, "ignore_eos": True, "n": 1000, "logprobs": 5, "stream": True}
    )
    with socket.create_connection(("127.0.0.1", own.worker_port)) as connection:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: Scrape(own.client)("vllm:num_requests_running"), "it runs")
        wait_until(lambda: not Scrape(own.client)("vllm:num_requests_running"), "it is freed")
        assert not connection.makefile("rb").read().endswith(b"0\r\n\r\n")


def test_open_streams_go_on_while_the_head_is_killed_and_comes_back(own):
    body = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True, "n": 24, "seed": 1}
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    own.client.ask(BODY)
    ours = descendants(("ray::ServeReplica", "ray::Worker", "ray::OrderedOutput"), own.worker.pid)
    assert len(ours) == 5
    earlier = Scrape(own.client)("vllm:generation_tokens_total")
    options = {"json": streamed, "timeout": 60, "trust_env": False}
    with httpx.stream("POST", own.client.url + COMPLETIONS, **options) as response:
        parts = response.iter_bytes()
        read = bytearray(next(parts))
        signal_all(own.head, "kill")
        made_before = Scrape(own.client)("vllm:generation_tokens_total") - earlier
        while read.count(b"\n\n") < made_before + 2000:
            read += next(parts)
        assert own.client.ask(BODY)["choices"]
        own.start_head()
        assert Scrape(own.client)("vllm:num_requests_running")
        read += b"".join(parts)
    survived = collected(as_response(body, read.decode().split("\n\n")[:-1]))

    wait_until(lambda: is_listening(own.head_port), "Serve is back on the head")
    wait_until(lambda: answers_an_offer_to_upgrade(own.head_port), "its new proxy is guarded")
    assert not any(map(is_gone, ours))
    descendants("ray::Worker", own.worker.pid)[0].kill()  # The new head has to be able to replace it.
    assert essence(own.client.ask(body)) == essence(survived)
