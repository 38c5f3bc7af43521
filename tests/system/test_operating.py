"""Metrics, logs and `verify`, on a real deployment."""

import json
import re
from pathlib import Path

import httpx
import pytest
import ray

from seriatim.cluster import RequestError
from seriatim.cluster.cli.main import main
from seriatim.cluster.runtime.ports import free_port
from tests.support.client import COMPLETIONS, Client, user
from tests.support.kubernetes import running
from tests.support.metrics import FILES, Scrape, alert_rules, dashboard_queries
from tests.support.on_ray import ROOT, App, descendants, wait_until

KEY = "sesame"
BODY = {"prompt": [9] * 40, "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.long)])
def num_ingresses(request):
    return request.param


@pytest.fixture(scope="module")
def app(cluster, tiny, num_ingresses):
    settings = {
        "api_server_count": num_ingresses,
        "api_key": KEY,
        "enable_log_requests": True,
        "max_num_seqs": 32,
    }
    with App(cluster, "operating", tiny, max_model_len=512, shutdown_timeout=1, **settings) as deployed:
        yield deployed


def wait_for_count(app, name, value, **labels):
    wait_until(lambda: Scrape(app)(name, **labels) == value, f"{name} is {value}", 30)
    return Scrape(app)


def test_a_scrape_sums_over_ingresses_and_is_labelled_by_engine(app, num_ingresses):
    app.ask(BODY)
    app.ask_together([BODY] * 19, stream=True)
    count = wait_for_count(app, "vllm:request_success_total", 20)
    labels = {"model_name": "tiny", "engine": app.status().name}
    expected = {
        "prompt_tokens": 800,
        "generation_tokens": 100,
        "prefix_cache_queries": 800,
        "prefix_cache_hits": 19 * 32,
    }
    assert {name: count(f"vllm:{name}_total", **labels) for name in expected} == expected
    for name in ("time_to_first_token", "request_queue_time", "request_prefill_time", "e2e_request_latency"):
        assert count(f"vllm:{name}_seconds_count", **labels) == 20
    waits = count("vllm:request_queue_time_seconds_sum") + count("vllm:request_prefill_time_seconds_sum")
    assert 0 < waits < count("vllm:time_to_first_token_seconds_sum")
    assert len(count.matching("seriatim_open_requests")) == num_ingresses
    assert count("seriatim_engine_info", fingerprint=app.ask(BODY)["system_fingerprint"]) == 1
    assert Client(app.url).get("/metrics").status_code == 401


def test_gauges_show_a_full_engine_and_a_client_that_leaves_is_an_abort(app):
    body = {"prompt": [5], "max_tokens": 500, "ignore_eos": True, "n": 1000, "stream": True}
    with httpx.stream(
        "POST", app.url + COMPLETIONS, json=body, headers=app.headers, trust_env=False, timeout=60
    ):
        count = Scrape(app)
        assert 0 < count("vllm:num_requests_running") <= 32 < count("vllm:num_requests_waiting")
        assert 0 < count("vllm:kv_cache_usage_perc") < 1
    wait_until(
        lambda: Scrape(app)("vllm:request_success_total", finished_reason="abort") > 500, "it is counted"
    )
    wait_for_count(app, "vllm:kv_cache_usage_perc", 0)


def test_every_metric_that_the_dashboard_rules_and_manual_name_is_scraped(app):
    count = Scrape(app)
    queries = [*dashboard_queries(), *(rule["expr"] for rule in alert_rules())]
    selectors = [each for query in queries for each in re.findall(r"([\w:]+)\{([^}]*)\}", query)]
    assert len(selectors) >= len(queries) > 30
    for name, matchers in selectors:
        assert count.matching(name, **dict(re.findall(r'(\w+)="(\w+)"', matchers))), (name, matchers)
    listed = re.findall(r"`((?:vllm:|seriatim_)\w+)`", (ROOT / "docs" / "operating.md").read_text())
    assert set(listed) == set(re.findall(r"^# TYPE (\S+)", count.text, re.MULTILINE))


def test_verify_passes(app, capsys):
    common = ["verify", app.url, "--api-key", KEY]
    assert main([*common, "--clients", "4", "--json", "-"]) == 0
    assert {check["result"] for check in json.loads(capsys.readouterr().out)["checks"].values()} == {"pass"}


@pytest.mark.long
def test_a_recording_replays(app, tmp_path):
    common = ["verify", app.url, "--api-key", KEY]
    assert main([*common, "--record", str(tmp_path / "kept")]) == 0
    assert main([*common, "--against", str(tmp_path / "kept")]) == 0


def test_no_log_of_ray_or_ours_holds_a_users_text(app):
    secret = "zq" + "canary"
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [secret]}}}
    response = app.post({"messages": user(secret), "response_format": schema, f"{secret} {secret}": 1})
    assert secret in response.text and secret in app.post({"prompt": secret, "model": secret}).text
    with pytest.raises(RequestError, match=secret):
        app.handle.chat.remote({"messages": user(secret), "model": secret}).result()
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())

    def everything():
        return b"".join(path.read_bytes() for path in logs.rglob("*") if path.is_file())

    line = f"[{response.headers['x-request-id']}] {response.json()['id']} ended: finish=stop"
    wait_until(lambda: line.encode() in everything(), "the request is logged", 30)
    assert secret.encode() not in everything()


@pytest.mark.long
def test_prometheus_scrapes_it_loads_the_rules_and_answers_every_panel(app, cluster, tmp_path):
    job = {"job_name": "demo", "metrics_path": "/operating/metrics", "authorization": {"credentials": KEY}}
    job["static_configs"] = [{"targets": [f"127.0.0.1:{cluster.port}"]}]
    config = {
        "global": {"scrape_interval": "1s"},
        "rule_files": [str(FILES / "alerts.yaml")],
        "scrape_configs": [job],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    prometheus = Client(f"http://127.0.0.1:{(port := free_port())}/api/v1")

    def answer(query):
        for name, value in {
            "$job": "demo",
            "$model": "tiny",
            "$__rate_interval": "1m",
            "$__range": "1h",
        }.items():
            query = query.replace(name, value)
        return prometheus.request("POST", "/query", data={"query": query}).json()["data"]["result"]

    with running(tmp_path, "prometheus", f"--web.listen-address=127.0.0.1:{port}"):
        wait_until(lambda: "ready to receive" in (tmp_path / "prometheus.log").read_text(), "it has started")
        wait_until(lambda: app.ask(BODY) and all(map(answer, dashboard_queries())), "every panel has data")
        assert len(prometheus.get("/rules").json()["data"]["groups"][0]["rules"]) == len(alert_rules())
        for rule in alert_rules():
            assert not answer(rule["expr"]), rule["alert"]
            # With its comparison turned to one that always holds, it has to find this deployment.
            (found, *_) = answer(
                re.sub(r"(>|==) [\d.]+$", "!= -1", rule["expr"])
                .replace(" < ", " <= ")
                .replace("unless", "and")
            )
            assert found["metric"]["model_name"] == "tiny"


@pytest.mark.long
def test_sums_do_not_fall_when_an_ingress_is_lost(app, num_ingresses):
    if num_ingresses == 1:
        pytest.skip("a lone ingress takes its counts with it")
    total = Scrape(app)("vllm:generation_tokens_total")
    app.ask_together([BODY] * 20)
    wait_until(lambda: Scrape(app)("vllm:generation_tokens_total") >= total + 100, "both have reported")
    descendants("ray::ServeReplica:operating:Ingress")[0].kill()
    wait_until(lambda: app.get("/metrics").status_code == 200, "the other answers")
    assert Scrape(app)("vllm:generation_tokens_total") >= total + 100
