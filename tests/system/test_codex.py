"""Codex's own CLI against the real routes, over a model that says what a test gives it.

It needs `codex` on the PATH: `npm install --global @openai/codex`.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import threading

import pytest
import uvicorn

from tests.support import dialects
from tests.support.call_formats import xml
from tests.support.dialects import hermes, script
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.on_ray import ROOT
from tests.support.wheels import published_template

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("codex"), reason="needs Codex's CLI")]
QUIET = ["check_for_update_on_startup=false", "analytics.enabled=false", "feedback.enabled=false"]
QUIET += ['otel.metrics_exporter="none"', "features.plugins=false", "features.apps=false"]
NOTE = 'say("a\\b") 山\n'
PATCH = f"*** Begin Patch\n*** Add File: note.txt\n+{NOTE}*** End Patch"


class Turns(ScriptedSource):
    """Says the next of its replies to each request."""

    def events(self, reply):
        script(self.api, self.replies.pop(0))
        return super().events(reply)


@pytest.fixture
def codex(checkpoint, tmp_path):
    """Runs it with the configuration in the docs. Gives what it printed, and the prompts that it caused."""

    def run(template, model, *replies):
        folder = checkpoint("llama", dialects.tagged_tokenizer)
        longer = {"max_position_embeddings": 1 << 17}
        api = InProcess(folder, Turns(), chat_template=published_template(template), hf_overrides=longer)
        api.model.names = [model]
        api.source.api = api
        api.source.replies = list(replies)
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(api._app, log_level="warning"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()

        documented = re.search(r"(?s)```toml\n(.*?)```", (ROOT / "docs/agents.md").read_text())[1]
        (home := tmp_path / "home").mkdir()
        (home / "config.toml").write_text(documented.replace("http://127.0.0.1:8000", url))
        (work := tmp_path / "work").mkdir()
        # Anything that it sent elsewhere would come to this server, and be refused.
        proxies = {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": "127.0.0.1"}
        own = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home), **proxies}
        options = ["--model", model, "--sandbox", "workspace-write", "--skip-git-repo-check"]
        try:
            done = subprocess.run(
                ["codex", "exec", *options, *(f"--config={each}" for each in QUIET), "Say hi"],
                cwd=work,
                env=own,
                input="",
                capture_output=True,
                text=True,
                timeout=120,
            )
        finally:
            server.should_exit = True
            thread.join()
        assert done.returncode == 0, done.stderr
        prompts = [api.model.vocabulary.decode(each.choices[0].prompt)[0] for each in api.source.requests]
        return done.stdout.strip(), prompts

    return run


def test_it_runs_a_namespaces_tool_and_sends_the_reasoning_back(codex):
    said = f"Is there a goal?\n</think>\n\n{xml('goals__get_goal')}"
    printed, prompts = codex("qwen3_5_think", "tiny", said, "None.\n</think>\n\nHi!")
    assert printed == "Hi!"
    before, _, result = prompts[1].partition(said)
    assert before == prompts[0] and '"goal":null' in result


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("qwen3", hermes(("apply_patch", json.dumps({"input": PATCH}, ensure_ascii=False)))),
        ("qwen3_coder", xml("apply_patch", input=PATCH)),
    ],
    ids=["json", "tags"],
)
def test_it_applies_a_patch_that_its_grammar_allowed(codex, tmp_path, template, said):
    """Codex offers that tool only to models whose names it knows."""
    printed, prompts = codex(template, "gpt-5.5", said, "Done.")
    assert printed == "Done." and said in prompts[1]
    assert (tmp_path / "work/note.txt").read_text() == NOTE, prompts[1].partition(said)[2]
