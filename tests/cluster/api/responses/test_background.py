"""Background responses, over a scripted model that stops half-way until it is let go."""

import asyncio
import functools

import pytest

from seriatim.cluster.api.responses import service
from seriatim.cluster.api.responses.store import LEASE_S
from seriatim.cluster.protocol.errors import overloaded
from tests.support.dialects import script
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.responses import RESPONSES, essence_of, events_in, final_of, said_in_response

SAID = "One two three four five six."
BODY = {"input": "Count.", "background": True, "seed": 1}


class Paused(ScriptedSource):
    def __init__(self):
        super().__init__()
        self.reached = asyncio.Event()
        self.go = asyncio.Event()
        self.freed = asyncio.Event()
        self.error = None

    async def pace(self, position):
        if position == 5:
            self.reached.set()
            try:
                await self.go.wait()
            finally:
                self.freed.set()
            if self.error:
                raise self.error

    def refuse(self, error):
        """The response goes on, as if another ingress ran it."""


@pytest.fixture
def half_way(tiny, monkeypatch):
    """Runs `scenario(api, http, path)` once a response has said part of its text."""
    monkeypatch.setattr(service, "RENEW_S", 0.01)

    async def run(scenario, **settings):
        script(api := InProcess(tiny, Paused(), **settings), SAID)
        async with api.session() as http, asyncio.timeout(60):
            queued = (await http.post(RESPONSES, json=BODY)).json()
            assert (queued["status"], queued["output"]) == ("queued", [])
            path = f"{RESPONSES}/{queued['id']}"
            await api.source.reached.wait()
            await api.store.read("", queued["id"], 2)  # It waits for the events after the first two.
            await scenario(api, http, path)

    return lambda scenario, **settings: asyncio.run(run(scenario, **settings))


def test_it_can_be_polled_and_its_stream_resumed_from_any_event(half_way):
    async def scenario(api, http, path):
        partial = (await http.get(path)).json()
        assert partial["status"] == partial["output"][0]["status"] == "in_progress"
        assert SAID.startswith(said_in_response(partial)[0])
        early = await http.post(RESPONSES, json={"input": "On.", "previous_response_id": partial["id"]})
        assert "not ended" in early.json()["error"]["message"]

        read = functools.partial(http.get, path)
        waiting = [
            asyncio.ensure_future(read(params={"stream": True, "starting_after": n})) for n in (-1, 20)
        ]
        await asyncio.sleep(0.05)
        api.source.go.set()
        events, late = map(events_in, await asyncio.gather(*waiting))
        assert said_in_response(final := final_of(events))[0] == SAID
        assert (late, (await read()).json()) == (events[21:], final)
        for after in range(len(events) + 2):
            assert (
                events_in(await read(params={"stream": True, "starting_after": after})) == events[after + 1 :]
            )
        assert (await http.post(f"{path}/cancel")).json() == final

        streamed = final_of(events_in(await http.post(RESPONSES, json=BODY | {"stream": True})))
        plain = (await http.post(RESPONSES, json=BODY | {"background": False})).json()
        assert essence_of(streamed) == essence_of(final) == essence_of(plain) | {"background": True}

    half_way(scenario)


async def ending(http, path):
    events = events_in(await http.get(path, params={"stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event for event in events if event.get("response", {}).get("output")] == events[-1:]
    assert SAID.startswith(said_in_response(events[-1]["response"])[0])
    return events[-1]["type"], events[-1]["response"]


def test_cancelling_ends_the_stream_keeps_the_text_and_frees_the_model(half_way):
    async def scenario(api, http, path):
        cancelled = (await http.post(f"{path}/cancel")).json()
        await api.source.freed.wait()
        assert cancelled["status"] == "cancelled"
        assert await ending(http, path) == ("response.incomplete", cancelled)

    half_way(scenario)


def test_deleting_frees_the_model_too(half_way):
    async def scenario(api, http, path):
        assert (await http.delete(path)).json()["deleted"]
        await api.source.freed.wait()
        assert (await http.get(path, params={"stream": True})).status_code == 404

    half_way(scenario)


def test_it_fails_when_its_lease_runs_out_and_not_while_that_is_renewed(half_way):
    async def scenario(api, http, path):
        for _ in range(3):
            api.now += LEASE_S / 2
            await asyncio.sleep(0.05)
        assert (await http.get(path)).json()["status"] == "in_progress"
        api.now += LEASE_S + 1
        kind, failed = await ending(http, path)
        assert (kind, failed["error"]["message"]) == (
            "response.failed",
            "the ingress replica that ran it was lost",
        )
        await api.source.freed.wait()

    half_way(scenario)


def test_a_full_store_refuses_new_ones_and_fails_one_that_outgrows_it(half_way):
    async def scenario(api, http, path):
        assert (await http.post(RESPONSES, json=BODY)).status_code == 429
        assert (await http.post(RESPONSES, json=BODY | {"input": "Again."})).json()["error"][
            "param"
        ] == "background"
        reading = asyncio.ensure_future(ending(http, path))
        await asyncio.sleep(0.05)
        api.source.go.set()
        kind, failed = await reading
        assert kind == "response.failed" and "--response-store-bytes" in failed["error"]["message"]
        assert (await http.get(path)).json() == failed

    half_way(scenario, response_store_bytes=11000)


def test_an_ingress_runs_only_so_many(half_way, monkeypatch):
    async def scenario(api, http, path):
        assert (await http.post(RESPONSES, json=BODY)).status_code == 429
        await http.post(f"{path}/cancel")
        await api.source.freed.wait()
        assert (await http.post(RESPONSES, json=BODY)).status_code == 200

    monkeypatch.setattr(service, "MAX_BACKGROUND_RESPONSES", 1)
    half_way(scenario)


def test_overload_is_not_put_down_to_the_prompt(half_way):
    async def scenario(api, http, path):
        api.source.error = overloaded("every queue is full")
        api.source.go.set()
        assert (await ending(http, path))[1]["error"]["code"] == "rate_limit_exceeded"

    half_way(scenario)


def test_a_reader_whose_ingress_stops_is_told_where_to_resume(half_way):
    async def scenario(api, http, path):
        reading = asyncio.ensure_future(http.get(path, params={"stream": True}))
        await asyncio.sleep(0.05)
        await api.service.drain(0)
        *events, last = events_in(await reading)
        assert (last["type"], last["sequence_number"]) == ("error", len(events))
        assert "shutting down" in last["message"]

    half_way(scenario)
