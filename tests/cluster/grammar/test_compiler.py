"""The cache, and the limits of the real sandbox."""

import asyncio
import json
import os
import signal
from unittest import mock

import psutil
import pytest

from seriatim.cluster.grammar.compiler import GrammarCompiler
from seriatim.cluster.grammar.constraint import Constraint
from seriatim.cluster.grammar.sandbox import MEMORY_BYTES, Process
from seriatim.cluster.protocol.errors import RequestError
from tests.support.grammars import byte_tables, closed
from tests.support.on_ray import is_gone, wait_until


def schema(document):
    return Constraint("json", json.dumps(document), param="guided_json")


def endless(name):
    """Checking its one value against its pattern would take for ever."""
    return schema({"enum": [{"a" * 60 + name: 1}], "patternProperties": {"^(a+)+$": {}}})


@pytest.fixture(scope="module")
def compiler():
    made = GrammarCompiler(byte_tables().alphabet, seconds=1, max_bytes=100_000)
    asyncio.run(made.compile(schema({})))
    return made


@pytest.fixture
def runs(compiler):
    with mock.patch.object(Process, "start", autospec=True, side_effect=Process.start) as run:
        yield run


def server_of(compiler):
    return psutil.Process(compiler._sandbox._server[0].pid)


def is_demoted(process):
    return os.sched_getscheduler(process.pid) == os.SCHED_IDLE


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather())


def test_a_constraint_is_compiled_once_until_it_is_evicted(compiler, runs):
    for _ in range(2):
        assert (
            len({id(each) for each in together(*(compiler.compile(schema(closed())) for _ in range(9)))}) == 1
        )
    assert runs.call_count == 1
    together(*(compiler.compile(schema({"const": number})) for number in range(7)))
    together(compiler.compile(schema(closed())))
    assert runs.call_count == 9


def test_a_slow_schema_is_refused_once_and_holds_up_no_other(compiler, runs):
    async def race():
        slow = asyncio.gather(*(compiler.compile(endless(name)) for name in "!?"))
        await asyncio.sleep(0)
        await compiler.compile(schema({"const": "quick"}))
        await compiler.check(schema({}), None, "1", [])
        assert not slow.done()
        await slow

    for work in (race(), compiler.compile(endless("!")), compiler.compile(endless("?"))):
        with pytest.raises(RequestError, match="guided_json: takes over 1 s of processor time") as refusal:
            asyncio.run(work)
        assert (refusal.value.status, runs.call_count) == (400, 4)


def test_when_its_requests_leave_a_job_is_dropped_or_if_begun_is_kept(compiler, runs):
    async def leave():
        waiting = [
            asyncio.create_task(compiler.compile(schema({"const": -1 - number}))) for number in range(99)
        ]
        await asyncio.sleep(0)
        for task in reversed(waiting):
            task.cancel()
        await asyncio.wait(waiting)
        await compiler.compile(schema({"const": -1}))

    with mock.patch.object(compiler, "_max_bytes", 1 << 30):
        asyncio.run(leave())
        wait_until(
            lambda: all(job.future.done() for job in compiler._jobs.values()), "those begun have ended"
        )
    compiled = [call.args[2].source for call in runs.call_args_list]
    assert len(set(compiled)) == len(compiled) < 50


@pytest.mark.parametrize(("number", "status"), [(signal.SIGSEGV, 400), (signal.SIGKILL, 503)])
def test_a_process_that_dies_fails_its_own_request_alone(compiler, number, status):
    def newcomers():
        return [child for child in server.children() if child not in earlier and is_demoted(child)]

    async def harm():
        (child,) = await asyncio.to_thread(wait_until, newcomers, "it is compiling")
        assert 0 < child.rlimit(psutil.RLIMIT_AS)[0] < server.memory_info().vms + 1.1 * MEMORY_BYTES
        child.send_signal(number)

    server = server_of(compiler)
    earlier = server.children()
    error, harmed = together(compiler.compile(endless(number.name)), harm())
    assert (error.status, harmed) == (status, None)
    assert asyncio.run(compiler.compile(schema({"const": number.name}))).engine == "xgrammar"


def test_an_answer_that_cannot_be_checked_is_an_error(compiler):
    costly = schema({"patternProperties": {"^(a+)+$": {}}})
    with pytest.raises(RequestError, match="could not be checked against guided_json: takes over 1 s"):
        asyncio.run(compiler.check(costly, None, json.dumps({"a" * 60 + "!": 1}), []))


def test_the_sandbox_ends_with_its_owner_and_is_started_again(compiler):
    asyncio.run(compiler.check(schema({}), None, "1", []))
    family = [server_of(compiler), *server_of(compiler).children()]
    compiler._sandbox._server[1].close()
    wait_until(lambda: all(map(is_gone, family)), "its processes are gone")
    with pytest.raises(RequestError, match="does not match guided_json: it is not JSON"):
        asyncio.run(compiler.check(schema({}), None, "{", []))
