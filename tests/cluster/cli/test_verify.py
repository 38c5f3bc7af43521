"""`seriatim verify`, against a server that plants each fault."""

import json
from pathlib import Path

import pytest

from seriatim.cluster.cli.main import main
from seriatim.cluster.cli.verify.command import CHECK_NAMES
from seriatim.cluster.cli.verify.run import CHECKS
from seriatim.cluster.runtime.ports import free_port
from tests.support.faulty_server import FaultyServer

# The check that has to find it, and what that has to say.
PLANTED = {
    "the cache changes a token": ("cache", "token 5: ' wreck' in place of"),
    "load moves logprobs": ("load", "logprob -0."),
    "chunks swap under load": ("load", "token "),
    "it fails under load": ("load", "HTTP 500"),
    "a stream drops its last token": ("stream", "token 23: the end in place of"),
    "the finish comes early": ("stream", "went on after its finish_reason"),
    "no [DONE]": ("stream", "did not end in one [DONE]"),
    "a chunk is cut": ("stream", "malformed"),
    "a choice is lost": ("choices", "the choices that came are [0, 1, 2]"),
    "choices share their noise": ("choices", "all 4 choices are the same"),
    "masks go to a neighbour": ("json", "breaks its schema"),
    "JSON loses its end under load": ("json", "not JSON"),
    "a stop across tokens is missed": ("stop", "in place of the end"),
    "a stop's start leaks": ("stop", "across tokens, streamed"),
    "held text is never flushed": ("stop", "the end in place of"),
    "characters are decoded token by token": ("characters", "\ufffd"),
}


@pytest.fixture
def verify(capsys):
    def run(server, *arguments):
        with server.serving() as url:
            status = main(["verify", url, *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def results(text):
    return {name: check["result"] for name, check in json.loads(text)["checks"].items()}


def test_a_server_that_keeps_the_promise_passes_every_check(verify, tmp_path):
    status, table, progress = verify(
        FaultyServer("a short queue"), "--clients", 4, "--json", tmp_path / "report"
    )
    assert results((tmp_path / "report").read_text()) == dict.fromkeys(CHECKS, "pass")
    assert (status, tuple(CHECKS)) == (0, CHECK_NAMES)
    assert table.endswith("7 passed, 0 failed, 0 skipped\n") and "[7/7] Split characters" in progress


@pytest.mark.parametrize("fault", PLANTED)
def test_each_planted_fault_fails_its_check_and_the_table_says_where(verify, fault):
    check, said = PLANTED[fault]
    status, table, _ = verify(FaultyServer(fault), "--checks", check)
    (row,) = [line for line in table.splitlines() if " FAIL " in line]
    assert status == 1 and row.startswith(CHECKS[check][0]) and said in row


def test_a_caches_fault_is_blamed_on_the_cache_alone_and_comes_with_its_request(verify):
    _, report, _ = verify(FaultyServer("the cache changes a token"), "--json", "-")
    assert results(report) == dict.fromkeys(CHECKS, "pass") | {"cache": "fail"}
    assert json.loads(report)["checks"]["cache"]["failures"][0]["request"]["temperature"] == 0


def test_text_alone_can_be_compared(verify):
    assert verify(FaultyServer("load moves logprobs"), "--checks", "load", "--no-logprobs")[0] == 0


def test_what_a_server_refuses_is_skipped_and_skipping_everything_is_no_pass(verify):
    status, table, _ = verify(FaultyServer("few features"))
    assert status == 0 and "comparing text alone" in table and "4 passed, 0 failed, 3 skipped" in table
    assert "not here" in table and "\x1b" not in table
    assert verify(FaultyServer("few features"), "--checks", "json")[0] == 2


def test_a_model_that_always_starts_alike_passes_and_a_load_that_was_refused_does_not(verify):
    assert verify(FaultyServer("a sure start"), "--checks", "choices")[0] == 0
    status, table, _ = verify(FaultyServer("short requests only"), "--checks", "load", "--clients", 4)
    assert status == 2 and "there was no load" in table


def test_a_key_is_sent_and_its_lack_is_explained(verify, monkeypatch):
    for model in ([], ["--model", "mock"]):
        status, _, error = verify(FaultyServer("a key"), "--wait", 3600, *model)
        assert status == 2 and "--api-key" in error
    monkeypatch.setenv("SERIATIM_API_KEY", "sesame\n")
    assert verify(FaultyServer("a key"), "--checks", "stream")[0] == 0


def test_no_server_is_not_a_failed_check(capsys):
    assert main(["verify", f"127.0.0.1:{free_port()}"]) == 2
    assert "cannot read a model's name" in capsys.readouterr().err


def test_a_recording_tells_two_deployments_apart(verify, tmp_path):
    path = tmp_path / "one.json"
    assert verify(FaultyServer(), "--record", path)[0] == 0
    assert verify(FaultyServer(), "--against", path)[0] == 0
    assert verify(FaultyServer("no logprobs"), "--against", path, "--no-logprobs")[0] == 0
    for other, said in (
        (FaultyServer(weights=1), "in place of"),
        (FaultyServer("few features"), "refused here"),
    ):
        status, table, _ = verify(other, "--against", path)
        assert status == 1 and said in table


def test_a_recording_of_version_1_still_opens(verify):
    status, report, _ = verify(
        server := FaultyServer(), "--against", Path(__file__).with_name("recording-1.json"), "--json", "-"
    )
    assert (status, results(report)) == (0, {"against": "pass"})
    assert server.bodies[-1]["template_date"] == "2030-01-31"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "cannot read"),
        ("{", "is not JSON"),
        ("[]", "is not a recording"),
        ('{"format": "seriatim-recording", "version": 2}', "has version 2"),
        (
            '{"format": "seriatim-recording", "version": 1, "model": "", "fingerprints": [], "cases": {}}',
            "damaged at cases",
        ),
    ],
)
def test_a_bad_recording_is_refused_before_any_request(verify, tmp_path, content, said):
    if content:
        (tmp_path / "kept").write_text(content)
    status, _, error = verify(server := FaultyServer(), "--against", tmp_path / "kept")
    assert status == 2 and said in error and not server.bodies


def test_no_file_is_lost_to_a_bad_path_or_a_failed_run(verify, tmp_path):
    (kept := tmp_path / "kept").write_text("earlier")
    for flags in (
        ["--record", kept, "--against", kept],
        ["--record", tmp_path],
        ["--json", tmp_path / "no" / "such"],
    ):
        assert verify(server := FaultyServer(), *flags)[0] == 2 and not server.bodies
    assert verify(FaultyServer("a key"), "--record", kept)[0] == 2
    assert verify(FaultyServer("the cache changes a token"), "--record", kept)[0] == 1
    assert kept.read_text() == "earlier"
