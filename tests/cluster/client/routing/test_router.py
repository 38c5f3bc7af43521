"""The real router and engines, on the simulator's clock and network."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.outcome import QueueFull
from tests.simulator.load import Client, random_request
from tests.simulator.parts import Ingress, Serve
from tests.simulator.world import World

MARKS = (11, 12, 13, 14)


def play(scenario, engines, **settings):
    world = World(1)
    world.settings = world.settings.model_copy(update={"routing_policy": "prefix", **settings})
    world.num_blocks = 1000

    async def start():
        world.serve = Serve(world)
        for weights in engines:
            world.serve.add(weights)
        await scenario(world)

    world.run(start())


def test_waiting_for_an_engine_is_bounded_and_the_error_says_what_is_missing():
    async def scenario(world):
        router = Ingress(world, "ingress").router
        with pytest.raises(RequestError, match=r"no engine is running.*failover_timeout_s, 7 s") as caught:
            await router.choose(MARKS, None, 0, [])
        assert (caught.value.status, world.loop.now) == (503, 7)
        world.serve.add(1)
        with pytest.raises(RequestError, match="no engine has the fingerprint"):
            await router.choose(MARKS, "0", 0, [])
        assert (await router.choose(MARKS, "1", 0, [])).name == "engine 0"

    play(scenario, [], failover_timeout_s=7)


def test_a_request_goes_only_to_an_engine_that_holds_its_length():
    async def scenario(world):
        longest = world.config.max_model_len
        world.config = replace(world.config, auto_model_len=True)
        world.serve.add(0)
        router = Ingress(world, "ingress").router
        world.config = replace(world.config, max_model_len=longest - 1)
        world.serve.add(0)
        await asyncio.sleep(3)
        for length, able in [(longest - 1, {"engine 0", "engine 1"}), (longest, {"engine 0"})]:
            assert {(await router.choose((), None, 0, [], length)).name for _ in range(4)} == able
        with pytest.raises(
            RequestError, match=f"no engine's KV cache holds this request's {longest + 1} tokens"
        ):
            await router.choose((), None, 0, [], longest + 1)

    play(scenario, [], routing_policy="round_robin")


def test_an_engine_of_another_model_is_not_used():
    async def scenario(world):
        world.settings = world.settings.model_copy(update={"model": "another"})
        ingress = Ingress(world, "ingress")
        await asyncio.sleep(3)
        with pytest.raises(RequestError, match="another model"):
            ingress.client.health()
        world.serve.add(0)
        await ingress.router.ready()
        assert ingress.client.health() == {"ready_engines": 1, "unready_engines": 1}

    play(scenario, [0])


def test_an_ingress_learns_of_prefixes_that_another_has_sent():
    async def scenario(world):
        router = Ingress(world, "ingress").router
        engine = world.serve.engines[1]
        request = random_request(world.draw, 1)
        await engine.core.generate(request, MARKS, Ingress(world, "other").outputs[0], replica=engine.name)
        await asyncio.sleep(1)
        assert [(await router.choose(MARKS, None, 0, [])).name for _ in range(2)] == [engine.name] * 2

    play(scenario, [0, 0], enable_prefix_caching=True)


def test_after_a_failure_the_first_engine_to_answer_does_not_get_every_stream():
    async def scenario(world):
        world.network.slow_share = 0
        router = Ingress(world, "ingress").router
        await asyncio.sleep(1)
        since = router.recheck()
        chosen = await asyncio.gather(*(router.choose((), None, since, []) for _ in range(4)))
        assert sorted(replica.name for replica in chosen) == ["engine 0"] * 2 + ["engine 1"] * 2

    play(scenario, [0, 0], routing_policy="round_robin")


@pytest.mark.parametrize("method", ["status", "generate"])
def test_a_call_that_serve_cancels_is_made_again(method):
    async def scenario(world):
        call = world.serve.call
        cancelled = []

        def cancel_the_first(name, called, *arguments):
            if called != method or cancelled:
                return call(name, called, *arguments)
            cancelled.append(future := world.loop.create_future())
            future.cancel()
            return future

        world.serve.call = cancel_the_first
        world.num_harms = 1
        client = Client(world, Ingress(world, "ingress"), random_request(world.draw, 1))
        await asyncio.wait_for(client.task, 60)
        assert cancelled and not client.error
        client.check()

    play(scenario, [0], max_failovers=4)


def with_grammar(request, key, **changes):
    choices = tuple(replace(each, params=replace(each.params, grammar=key)) for each in request.choices)
    grammar = key and SimpleNamespace(key=key, loaded_bytes=1)
    return replace(request, choices=choices, grammar=grammar, **changes)


def test_requests_that_wait_for_their_grammars_count_as_queued():
    async def scenario(world):
        (engine,) = world.serve.engines
        output = Ingress(world, "ingress").outputs[0]
        engine.workers.is_stuck = True
        first, second = (with_grammar(random_request(world.draw, i), str(i), priority=0) for i in (1, 3))
        waiting = asyncio.create_task(engine.core.generate(first, (), output, replica=engine.name))
        await asyncio.sleep(0.1)
        assert (await engine.core.status()).num_waiting == len(first.choices)
        assert isinstance(await engine.core.generate(second, (), output, replica=engine.name), QueueFull)
        waiting.cancel()
        await asyncio.sleep(0.1)
        assert (await engine.core.status()).num_waiting == 0

    play(scenario, [0], max_queued_seqs=1)


@pytest.mark.parametrize(("is_suspect", "neighbours"), [(False, "shared"), (True, "none")])
def test_neighbours_are_not_blamed_while_a_suspects_grammar_loads(is_suspect, neighbours):
    async def scenario(world):
        (engine,) = world.serve.engines
        output = Ingress(world, "ingress").outputs[0]
        engine.workers.is_stuck = True
        plain = with_grammar(random_request(world.draw, 1), None)
        deadly = with_grammar(random_request(world.draw, 2), "x", is_suspect=is_suspect)
        calls = asyncio.gather(
            *(engine.core.generate(each, (), output, replica=engine.name) for each in (plain, deadly))
        )
        await asyncio.sleep(0.2)
        engine.workers.kill()
        assert [outcome.blame for outcome in await calls] == [neighbours, "shared"]

    play(scenario, [0], max_queued_seqs=100)
