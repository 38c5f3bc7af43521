"""The Messages API in the same-bytes matrix, on a real deployment, and under Claude Code."""

import asyncio
import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import threading

import anthropic
import pytest
import uvicorn

from seriatim.cluster import Handle
from tests.support import checkpoints
from tests.support.client import route_of, user
from tests.support.dialects import DIAL, DIALECTS, hermes, said_in, tools
from tests.support.grammars import closed
from tests.support.in_process import HoppingSource, InProcess, ScriptedSource
from tests.support.messages import (
    anthropic_tools,
    ask,
    create,
    essence_of_message,
    image_block,
    said_in_message,
    with_sdk,
)
from tests.support.on_ray import App
from tests.support.pictures import picture, showing
from tests.system import matrix

TOKENIZER, PARSERS = DIALECTS["qwen3"]
SHARED = {"max_model_len": 640, **PARSERS}
STORY = "The tide comes in and the tide goes out, twice in each day. " * 3
COMMON = {"messages": user(STORY), "seed": 7, "max_tokens": 30, "template_date": "2030-01-02"}
WORD = closed(w={"type": "string", "maxLength": 6})
# Each as Messages spells it, and as chat does.
PAIRS = [
    ({"temperature": 0}, {"temperature": 0}),
    ({"top_k": 40, "top_p": 0.8, "stop_sequences": ["e"]}, {"top_k": 40, "top_p": 0.8, "stop": "e"}),
    ({"system": "Be brief."}, {"messages": [{"role": "system", "content": "Be brief."}, *user(STORY)]}),
    (
        {
            "tools": anthropic_tools(DIAL),
            "tool_choice": {"type": "tool", "name": "set_dial"},
            "max_tokens": 99,
        },
        {"tools": tools(DIAL), "tool_choice": {"function": {"name": "set_dial"}}, "max_tokens": 99},
    ),
    (
        {"output_config": {"format": {"type": "json_schema", "schema": WORD}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": WORD}}},
    ),
]
REQUESTS = [COMMON | body for body, _ in PAIRS]
CROWD = [*matrix.CROWD, matrix.REQUESTS["long output"] | {"n": 8}]  # That one outgrows a small cache.


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("llama", TOKENIZER)


@functools.cache
def plain(model):
    return InProcess(model, **SHARED, **matrix.PLAIN)


@functools.cache
def baseline(model):
    return [essence_of_message(ask(plain(model), body)) for body in REQUESTS]


def in_a_crowd(api, stream, crowd=()):
    async def send(sdk):
        async with api.session() as session:
            others = [session.post(route_of(body), json=body) for body in crowd]
            return await asyncio.gather(*others, *(create(sdk, body, stream) for body in REQUESTS))

    return list(map(essence_of_message, with_sdk(api, send)[len(crowd) :]))


def assert_same(message, chat):
    content, reasoning, calls, _ = said_in(chat)
    assert said_in_message(message) == (
        content,
        reasoning,
        [(name, json.loads(text)) for name, text in calls],
    )
    assert message["system_fingerprint"] == chat["system_fingerprint"]
    counts = message["usage"]
    assert (counts["input_tokens"] + counts["cache_read_input_tokens"], counts["output_tokens"]) == (
        chat["usage"]["prompt_tokens"],
        chat["usage"]["completion_tokens"],
    )


def test_it_gives_chats_tokens(model):
    for body, as_chat in PAIRS:
        assert_same(ask(plain(model), COMMON | body), plain(model).ask(COMMON | as_chat))


def test_it_gives_chats_tokens_for_images(seeing):
    api = seeing()
    blocks = [{"type": "text", "text": "Look."}, image_block(picture(0)), image_block(picture(1))]
    message = ask(api, COMMON | {"messages": user(blocks)})
    assert_same(message, api.ask(COMMON | {"messages": showing("Look.", picture(0), picture(1))}))


@pytest.mark.parametrize(
    "layout",
    [
        name if name == "drafts, blocks of 5, preemption" else pytest.param(name, marks=pytest.mark.long)
        for name in matrix.LAYOUTS
    ],
)
def test_same_bytes_under_every_layout(model, layout):
    settings = dict(matrix.LAYOUTS[layout])
    if "num_gpu_blocks_override" in settings:  # The context is twice the matrix's.
        settings["num_gpu_blocks_override"] *= 2
    api = InProcess(model, **SHARED, **settings)
    for stream in (True, False):
        assert in_a_crowd(api, stream, CROWD) == baseline(model)
    assert (api.num_preemptions() > 0) == ("num_gpu_blocks_override" in settings)
    cached = [ask(api, REQUESTS[0])["usage"]["cache_read_input_tokens"] for _ in range(2)]
    assert (cached[1] > 0) == settings.get("enable_prefix_caching", True)


def test_same_bytes_through_failover(model):
    api = InProcess(model, HoppingSource(model, max_model_len=640), **SHARED)
    assert in_a_crowd(api, stream=True) == baseline(model)
    assert api.source.num_hops > len(REQUESTS)


@pytest.mark.long
def test_same_bytes_from_a_deployment_and_its_handle(cluster, model):
    with App(cluster, "messages", model, **SHARED, tensor_parallel_size=2, api_key="key") as app:

        async def send_all():
            async with anthropic.AsyncAnthropic(base_url=app.url, api_key="key") as sdk:
                return await asyncio.gather(*(create(sdk, body, stream=True) for body in REQUESTS))

        assert list(map(essence_of_message, asyncio.run(send_all()))) == baseline(model)
        handle = Handle(app.handle)
        replies = [handle.messages.remote(body).result() for body in REQUESTS]
        assert [essence_of_message(each.model_dump(exclude_none=True)) for each in replies] == baseline(model)
        events = list(handle.messages_stream.remote(REQUESTS[0]))
        said = "".join(event.delta.text or "" for event in events if event.delta)
        assert (said, events[-1].type) == (replies[0].content[-1].text, "message_stop")
        usage = replies[0].usage
        counted = handle.count_tokens.remote({"messages": user(STORY)}).result()
        assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


@contextlib.contextmanager
def listening(api):
    server = uvicorn.Server(uvicorn.Config(api._app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("claude"), reason="needs `npm install -g @anthropic-ai/claude-code`")
def test_claude_code_runs_a_tool_and_reads_the_answer(model, tmp_path):
    (note := tmp_path / "note.txt").write_text("The password is marmalade.\n")
    reading = "<think>Read it.</think>" + hermes(("Read", json.dumps({"file_path": str(note)})))
    prompts = []

    class Agent(ScriptedSource):
        def events(self, reply):
            prompts.append(api.model.vocabulary.decode(reply.request.choices[0].prompt)[0])
            said = "It is marmalade." if "marmalade" in prompts[-1] else reading
            self.tokens = [*api.encode(said), checkpoints.EOS]
            return super().events(reply)

    template = checkpoints.TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    wide = {"hf_overrides": {"max_position_embeddings": 100_000}, "chat_template": template}
    api = InProcess(model, Agent(), **wide, **PARSERS, api_key="dummy")
    off = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"]
    with listening(api) as url:
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **dict.fromkeys(off, "1")}
        env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy", "ANTHROPIC_MODEL": "tiny"}
        command = ["claude", "-p", "What is in note.txt?", "--allowedTools", "Read"]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 200}
        run = subprocess.run(command, env=env, cwd=tmp_path, **options)
    assert (run.returncode, run.stdout.strip()) == (0, "It is marmalade."), run.stderr
    first, second = prompts
    assert second.startswith(f"{first}Read it."), "the cache would miss, or the thinking was lost"
