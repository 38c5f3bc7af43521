"""The real fleet and engines, on the simulator's clock and network."""

import asyncio

import pytest

from seriatim.cluster.errors import RequestError
from tests.simulator.load import random_request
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
        fleet = Ingress(world, "ingress").fleet
        with pytest.raises(RequestError, match=r"no engine is running.*failover_timeout_s, 7 s") as caught:
            await fleet.choose(MARKS, None, 0, [])
        assert (caught.value.status, world.loop.now) == (503, 7)
        world.serve.add(1)
        with pytest.raises(RequestError, match="no engine has the fingerprint"):
            await fleet.choose(MARKS, "0", 0, [])
        assert (await fleet.choose(MARKS, "1", 0, [])).name == "engine 0"

    play(scenario, [], failover_timeout_s=7)


def test_an_engine_of_another_model_is_not_used():
    async def scenario(world):
        world.settings = world.settings.model_copy(update={"model": "another"})
        ingress = Ingress(world, "ingress")
        await asyncio.sleep(3)
        with pytest.raises(RequestError, match="another model"):
            ingress.client.health()
        world.serve.add(0)
        await ingress.fleet.ready()
        assert ingress.client.health() == {"ready_engines": 1, "unready_engines": 1}

    play(scenario, [0])


def test_an_ingress_learns_of_prefixes_that_another_has_sent():
    async def scenario(world):
        fleet, engine = Ingress(world, "ingress").fleet, world.serve.engines[1]
        request = random_request(world.draw, 1)
        await engine.service.generate(request, MARKS, Ingress(world, "other").outputs[0], replica=engine.name)
        await asyncio.sleep(1)
        assert [(await fleet.choose(MARKS, None, 0, [])).name for _ in range(2)] == [engine.name] * 2

    play(scenario, [0, 0], enable_prefix_caching=True)
