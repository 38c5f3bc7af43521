"""`seriatim run-batch`: its results, its bad lines, and runs that are cut short."""

import json
import signal
import subprocess
import sys
import tracemalloc
from contextlib import closing, nullcontext

import pytest

from seriatim.cluster.cli.main import main
from seriatim.cluster.offline import batch_files, start
from seriatim.cluster.offline.batch_files import BatchFiles
from seriatim.cluster.offline.session import Session
from seriatim.cluster.protocol.errors import bad_field, unavailable
from tests.support.client import CHAT, COMPLETIONS, GENERATE, user
from tests.support.messages import MESSAGES, essence_of_message
from tests.support.on_ray import wait_until
from tests.support.responses import RESPONSES
from tests.system.matrix import essence

DATED = {"seed": 3, "template_date": "2030-01-02"}
BODIES = {
    CHAT: {"messages": user("Grüße"), "max_tokens": 30, "logprobs": True, **DATED},
    COMPLETIONS: {"prompt": "The tide", "n": 2, "logprobs": 1, "seed": 3},
    RESPONSES: {"input": "Go.", "max_output_tokens": 9, "store": False, **DATED},
    MESSAGES: {"messages": user("Go."), "max_tokens": 3, **DATED},
    GENERATE: {"token_ids": [5, 6], "sampling_params": {"seed": 3, "max_tokens": 4}},
}


def line(custom_id, url=COMPLETIONS, **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"prompt": custom_id}}
    return json.dumps(request, ensure_ascii=False)


class Batch:
    """Two files, and the command over a model that repeats each prompt."""

    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.asked = []
        self.failures = {}

    async def call(self, method, body):
        self.asked.append(prompt := body.get("prompt"))
        if failure := self.failures.get(prompt):
            raise failure
        return {"system_fingerprint": "fp", "said": body}

    def write(self, *lines):
        self.source.write_text("".join(f"{each}\n" for each in lines))

    def run(self, *flags, model="a-model"):
        self.asked.clear()
        return main(["run-batch", "-i", str(self.source), "-o", str(self.target), "--model", model, *flags])

    def results(self):
        return [json.loads(each) for each in self.target.read_bytes().splitlines()]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    own = Batch(tmp_path)
    monkeypatch.setattr(start, "start", lambda settings: Session(lambda loop: nullcontext(own.call), 4))
    return own


def flags_for(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def check_against(api, results):
    assert [each["custom_id"] for each in results] == list(BODIES)
    for result, (url, body) in zip(results, BODIES.items(), strict=True):
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        own = essence_of_message if url == MESSAGES else essence
        assert own(result["response"]["body"]) == own(api.post(body, url).json())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_each_line_gets_the_servers_reply_in_the_inputs_order(tmp_path, tiny, small, api, ranks, request):
    if ranks > 1:
        request.getfixturevalue("cluster")
    batch = Batch(tmp_path)
    batch.write(*(line(url, url, **body, stream=True) for url, body in BODIES.items()))
    assert batch.run(*flags_for(small), "-tp", str(ranks), model=str(tiny)) == 0
    check_against(api, batch.results())


def test_a_bad_line_fails_alone_and_names_its_number(batch, monkeypatch, capsys):
    monkeypatch.setattr(batch_files, "MAX_BODY_BYTES", 200)
    batch.failures["refused"] = bad_field("prompt", "is too long")
    bad = {
        b'{"custom_id": "cut", "bo': "not valid JSON",
        b"[1]": "one JSON object",
        line("é").encode("latin-1"): "can't decode",
        line("x" * 500).encode(): "not valid JSON",
        line(None).encode(): "custom_id: is required",
        line("first", prompt="other").encode(): "is that of line 1",
        line("first").encode(): "is that of line 1",
        line("url", "/v1/embeddings").encode(): "url: must be one of /v1/chat/completions",
        line("get").replace("POST", "GET").encode(): "method: must be POST",
        b'{"custom_id": "\\ud800", "url": "/v1/completions"}': "body: is required",
        line("refused").encode(): "prompt: is too long",
    }
    batch.source.write_bytes(b"\n".join([line("first").encode(), b"", *bad, line("last").encode()]))
    assert batch.run() == 0
    first, *failed, last = batch.results()
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "last")
    for number, (result, said) in enumerate(zip(failed, bad.values(), strict=True), 3):
        assert (result["error"]["line"], result["response"]["status_code"]) == (number, 400)
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert said in result["error"]["message"]
    assert "2 of 13 lines done, 11 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    "written",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", " \n\t\n")).strip(" \t").encode(),
        lambda text: text.strip().encode(),
        lambda text: text.replace("\n", "\n\ufeff").encode(),
        lambda text: "\n".join(json.dumps(json.loads(each)) for each in text.split("\n")[:-1]).encode(),
    ],
    ids=["BOM", "UTF-16 and CRLF", "CR", "blank lines", "no last newline", "joined files", "escapes"],
)
def test_a_file_as_people_write_it_gives_the_same(batch, written):
    batch.write(line("Grüße\u2028山"), line(7, "https://api.example/completions/?v=1", prompt="b"))
    batch.run()
    clean = batch.target.read_bytes()
    batch.source.write_bytes(written(batch.source.read_text()))
    assert batch.run("--overwrite") == 0
    assert (batch.target.read_bytes(), batch.asked) == (clean, ["Grüße\u2028山", "b"])


def test_a_run_that_is_cut_anywhere_resumes_with_no_line_redone_or_lost(batch):
    batch.write(*map(line, "abc"))
    batch.run()
    whole = batch.target.read_bytes()
    a, b, c = whole.splitlines(keepends=True)
    as_they_ended = c + a + b
    for length in [*range(0, len(whole), 97), 5, len(c) - 1, len(c), len(whole)]:
        batch.target.write_bytes(kept := as_they_ended[:length])
        assert batch.run() == 0
        assert (batch.target.read_bytes(), batch.asked) == (whole, sorted("cab"[kept.count(b"\n") :]))
    assert sorted(each.name for each in batch.target.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_failures_and_new_lines_are_run_again_wherever_the_others_have_moved(batch):
    batch.write(line("a"), "{oops", line("c"))
    batch.failures["c"] = unavailable("no engine")
    assert batch.run() == 1
    batch.failures.clear()
    batch.write(line("new"), line("b"), line("c"), line("a"))
    assert (batch.run(), batch.asked) == (0, ["new", "b", "c"])
    assert [(each["custom_id"], each["error"]) for each in batch.results()] == [
        (name, None) for name in ("new", "b", "c", "a")
    ]


def test_an_output_that_is_not_this_batchs_is_left_as_it_is(batch, capsys):
    def refusal(**options):
        before = batch.target.read_bytes()
        assert (batch.run(**options), batch.target.read_bytes()) == (1, before)
        return capsys.readouterr().err

    batch.write(line("a"))
    batch.run()
    assert "for another model" in refusal(model="other")
    with closing(BatchFiles(batch.source, batch.target, "a-model")):
        assert "another run is writing" in refusal()
    batch.write(line("a", prompt="changed"))
    assert "--overwrite" in refusal()
    batch.target.write_text(batch.target.read_text().replace('"version": 1', '"version": 2'))
    assert "has the version 2" in refusal()
    batch.target.write_text("my notes")
    assert "no result of run-batch" in refusal()
    batch.write("[", line("a"), "]")
    assert "a JSON list" in refusal()
    batch.source.unlink()
    assert "in.jsonl" in refusal()
    batch.source = batch.target
    assert "another file than the input" in refusal()


def test_memory_does_not_grow_with_the_file(batch):
    def peak(count):
        batch.write(*(line(str(number), prompt=None, padding="x" * 1000) for number in range(count)))
        tracemalloc.start()
        try:
            assert batch.run("--overwrite") == batch.run() == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1500) < peak(100) + 500_000  # The files differ by 3 MB.


@pytest.mark.long
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_command_keeps_its_results(tmp_path, tiny, small, how):
    batch = Batch(tmp_path)
    body = {"prompt": "The", "max_tokens": 300, "ignore_eos": True}
    batch.write(*(line(str(number), **body) for number in range(200)))
    flags = [*flags_for(small), "--max-num-seqs", "4"]
    command = [sys.executable, "-m", "seriatim.cluster.cli", "run-batch", tiny, "-i", batch.source]
    with subprocess.Popen([*command, "-o", batch.target, *flags]) as process:
        wait_until(
            lambda: batch.target.exists() and batch.target.read_bytes().count(b"\n") > 4, "some are done"
        )
        process.send_signal(how)
    assert process.returncode == (130 if how == signal.SIGTERM else -how)
    kept = batch.target.read_bytes().split(b"\n")[:-1]
    assert len(kept) < 200
    assert batch.run(*flags, model=str(tiny)) == 0
    assert set(kept) < set(batch.target.read_bytes().split(b"\n"))  # A line that was redone has another seed.
    assert [each["custom_id"] for each in batch.results()] == list(map(str, range(200)))
