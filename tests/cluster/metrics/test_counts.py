"""What a request adds to the metrics and to the log."""

import asyncio
import logging
import os
import subprocess
import sys

import pytest

from seriatim.cluster.metrics.ledger import Ledger, Series
from seriatim.cluster.metrics.server_metrics import GONE_ENGINE_S, ServerMetrics
from seriatim.cluster.output.reorder import ReorderBuffer
from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.errors import inconsistent
from seriatim.cluster.runtime.log import withhold_error_text
from seriatim.workers.protocol.scheduler_output import TokenRecord
from tests.support.client import COMPLETIONS, user
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.metrics import Scrape

SECRET = "my diary says"


@pytest.fixture
def logged(tiny):
    api = InProcess(tiny, ScriptedSource(), max_model_len=512, enable_log_requests=True)
    api.source.tokens = api.encode(SECRET)
    return api


@pytest.mark.parametrize("group", [1, 3])
def test_counts_agree_with_usage_however_tokens_are_grouped(scripted, group):
    scripted.source.tokens = [70] * 7
    scripted.source.group = group
    usage = scripted.ask({"prompt": [[5, 6], [7, 8, 9]], "n": 2, "max_tokens": 7})["usage"]
    scripted.refusal({"prompt": [5], "top_p": 7})
    count = Scrape(scripted)
    assert count("vllm:prompt_tokens_total") == usage["prompt_tokens"] == 5
    assert count("vllm:generation_tokens_total") == count("vllm:request_generation_tokens_sum") == 28
    assert (
        count("vllm:request_success_total", finished_reason="length")
        == count("vllm:request_success_total")
        == 4
    )
    assert (
        count("vllm:time_to_first_token_seconds_count")
        == count("vllm:e2e_request_latency_seconds_count")
        == 4
    )
    assert count("vllm:inter_token_latency_seconds_count") == 4 * 6
    assert [count("seriatim_http_responses_total", status=status) for status in ("200", "400", "429")] == [
        1,
        1,
        0,
    ]


def test_integrity_failures_are_counted_by_their_check_and_logged_without_the_answer(logged, lines):
    logged.source.tokens.append(min(logged.model.eos_token_ids))
    body = {"messages": user("Go."), "response_format": {"type": "json_object"}}
    assert logged.post(body).json()["error"]["code"] == "invalid_output"
    logged.source.tokens = [70]
    logged.source.error = inconsistent("record 1 came twice")
    assert logged.post({"prompt": [5]}).status_code == 500
    count = Scrape(logged)
    assert [count("seriatim_integrity_failures_total", check=each) for each in ("chunks", "constraint")] == [
        1,
        1,
    ]
    assert count("vllm:request_success_total", finished_reason="error") == 2
    errors = [line for line in lines if line.startswith("ERROR") and " ended: " in line]
    assert "invalid_output" in errors[0] and "came twice" in errors[1] and "diary" not in "".join(lines)


def test_every_line_has_the_request_id_and_none_has_text(logged, lines):
    def send(**fields):
        body = {"prompt": SECRET, SECRET: 1, "colour": SECRET, **fields}
        return logged.request("POST", COMPLETIONS, json=body, headers={"X-Request-Id": "trace 7%s"})

    reply = send().json()
    assert reply["id"] in lines[-1] and f"output_tokens={reply['usage']['completion_tokens']} " in lines[-1]
    assert send(model=SECRET).status_code == 404
    logged.source.error = KeyError(SECRET)
    assert send().status_code == 500 and "error" in send(stream=True).text
    assert all(" [trace_7_s] " in line for line in lines) and "diary" not in "".join(lines)
    assert "colour" in lines[0] and "KeyError" in lines[-1] and "in events" in lines[-1]


def test_a_response_is_counted_and_logged_under_its_id_too(logged, lines):
    reply = logged.request(
        "POST", "/v1/responses", json={"input": SECRET}, headers={"X-Request-Id": "r-1"}
    ).json()
    assert "[r-1] resp_" in lines[-1] and reply["id"] not in lines[-1]  # That would let a reader fetch it.
    assert Scrape(logged)("vllm:generation_tokens_total") == reply["usage"]["output_tokens"]


def test_requests_that_succeed_are_not_logged_unless_asked(scripted, lines):
    scripted.source.tokens = [70]
    assert scripted.ask({"prompt": [5]})["choices"] and not lines


def test_a_client_that_leaves_in_its_upload_is_no_error_of_ours(scripted, lines):
    async def leave():
        return {"type": "http.disconnect"}

    async def ignore(message):
        pass

    scope = {"type": "http", "method": "POST", "path": COMPLETIONS, "headers": [], "query_string": b""}
    asyncio.run(scripted._app(scope, leave, ignore))
    assert Scrape(scripted)("seriatim_http_responses_total", status="400") == 1 and not lines


def test_another_loggers_traceback_loses_its_message():
    try:
        raise ValueError(SECRET)
    except ValueError:
        record = logging.makeLogRecord({"msg": "Request failed.", "exc_info": sys.exc_info()})
    assert withhold_error_text(record)
    assert logging.Formatter().format(record).endswith("raise ValueError(SECRET)\nValueError")


@pytest.mark.parametrize(("path", "stream"), [("/proc/self/fd/1", "stdout"), ("/no/such/file", "stderr")])
def test_the_log_can_go_to_a_pipe_and_a_bad_path_loses_no_line(path, stream):
    command = [sys.executable, "-c", "from seriatim.cluster.runtime.log import logger; logger.info('hello')"]
    result = subprocess.run(
        command, env=os.environ | {"SERIATIM_LOG_FILE": path}, capture_output=True, text=True
    )
    assert getattr(result, stream).endswith(" hello\n")


def test_reordered_and_repeated_chunks_are_counted():
    buffer = ReorderBuffer()
    counts = []
    buffer.open(("r", 0), {0: 0})
    for start, length in [(0, 1), (2, 1), (2, 1), (1, 1), (2, 2), (4, 1)]:
        buffer.put(Chunk("r", 0, 0, start, (TokenRecord(7),) * length))
        counts.append((buffer.num_reordered, buffer.num_repeated))
    assert counts == [(0, 0), (1, 0), (1, 1), (1, 1), (1, 2), (1, 2)]


def test_the_series_of_an_engine_outlast_it_for_a_while_and_no_longer():
    def engines():
        return {each.labels.get("engine") for family in metrics.collect() for each in family.samples} - {
            None,
            "none",
        }

    metrics = ServerMetrics("tiny", 64)
    for now, listed, shown in [
        (0, "a", "a"),
        (5, "b", "ab"),
        (GONE_ENGINE_S, "b", "ab"),
        (GONE_ENGINE_S + 6, "b", "b"),
    ]:
        metrics.follow(list(listed), now)
        assert engines() == set(shown)


def test_a_sum_keeps_a_lost_replicas_counts_and_drops_its_gauges():
    old, new = (Series("tokens", "tokens_total", (("engine", name),)) for name in ("old", "new"))
    gauge = Series("open", "open", (("ingress", "lost"),), is_gauge=True)
    clock = [0]
    ledger = Ledger(lambda: clock[-1])
    ledger.report("lost", {old: 1, new: 10, gauge: 3})
    for now, total in [
        (1, {old: 1, new: 15, gauge: 3}),
        (60, {old: 1, new: 15}),
        (GONE_ENGINE_S + 1, {new: 15}),
    ]:
        clock.append(now)
        ledger.report("alive", {new: 5})
        ledger.tidy()
        assert ledger.total() == total
