"""What stands in for Ray's actors and for Serve, around the real engines, output actors and clients."""

import asyncio
from collections import deque
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from seriatim.cluster.client.engine_client import EngineClient
from seriatim.cluster.client.routing.router import EngineRouter
from seriatim.cluster.config.hashes import config_hash_of
from seriatim.cluster.engine.control import follow
from seriatim.cluster.engine.core import EngineCore
from seriatim.cluster.metrics.incidents import Incidents
from seriatim.cluster.output.actor import OrderedOutput
from seriatim.cluster.output.receiver import Receiver
from seriatim.cluster.protocol.state import Place
from tests.simulator.machine import Call, Lost, Process
from tests.simulator.model import FakeRunner, require
from tests.simulator.trainer import weights_in

_LAYER_S = 0.4


class Workers:
    """An executor. Its calls run in turn, and on a "GPU" each answers with the result of the last."""

    def __init__(self, world, engine, weights):
        self._world = world
        self._engine = engine
        self._runner = FakeRunner(world.config, weights)
        self.config = replace(world.config, device=world.device)
        self.min_plan_s = {"cpu": 0.2, "cuda": 0.02}[world.device]
        self.num_blocks = world.num_blocks
        self.fingerprint = str(weights)
        self.process = Process(world.network, f"{engine.name}'s workers")
        self.is_stuck = self.was_harmed = self.was_unlucky = False
        self.held = set()
        self._num_layers = 0
        self._open = None
        self._is_awake = True
        self._queue = deque()
        self._has_work = asyncio.Event()
        self.process.start(self._work())

    def _in_turn(self, function, *arguments):
        call = Call(self._world.network)
        self.process.calls[call] = None
        if self.process.is_dead:
            call.answer(error=Lost("a worker is dead"))
        self._queue.append((call, function, arguments))
        self._has_work.set()
        return call

    async def _work(self):
        while True:
            while not self._queue or self.is_stuck:
                self._has_work.clear()
                await self._has_work.wait()
            call, function, arguments = self._queue.popleft()
            seconds = self._world.step_s() if function == self._execute else 0
            while seconds > 0:
                await asyncio.sleep(min(seconds, _LAYER_S))
                seconds = seconds - _LAYER_S
                self._num_layers = self._num_layers + 1
            try:
                result = function(*arguments)
            except Exception as error:
                self._world.loop.errors.append({"exception": error})
                return
            if not self.process.is_dead:
                del self.process.calls[call]
                call.answer(result)

    def execute(self, plan):
        scheduler = self._engine.scheduler
        if name := scheduler.quarantined:
            own = {sequence.number for sequence in scheduler._quarantine.current}
            if any(row.sequence not in own for each in scheduler.in_flight for row in each.rows):
                self._world.fail(f"{name} is not alone in quarantine")
        trainer = self._world.trainer
        if plan and trainer and (trainer.is_halted or int(self.fingerprint) < trainer.weights):
            self._world.fail(f"{self._engine.name} goes on as before a pause or an update")
        return self._in_turn(self._execute, plan)

    def _execute(self, plan):
        require(self._is_awake or not plan, "a plan came to workers that sleep")
        result = self._runner.execute(plan) if plan else None
        seqs = [self._runner.states[row.seq_index][0] for row in plan.rows] if plan else []
        for each in seqs:
            needed = {each.params.grammar, *(span.key for span in each.new_seq.images)} - {None}
            needed |= {int(each.new_seq.adapter[1])} if each.new_seq.adapter else set()
            require(needed <= self.held, "a plan needs a grammar, image or adapter that the workers lack")
        if any(self._world.is_poisoned(each) for each in seqs):
            self._world.note_poisoning(self._engine)
            self.kill()
        if self.config.device == "cuda":
            result, self._open = self._open, result
        return result

    async def _load(self, key):
        await self._in_turn(self.held.add, key)

    def load_grammar(self, compiled):
        return self._load(compiled.key)

    async def load_image(self, image):
        await asyncio.sleep(self._world.step_s())
        self._in_turn(self.held.add, image.key)

    def drop_images(self, keys):
        self._in_turn(self.held.difference_update, keys)

    drop_grammars = drop_images

    def load_adapter(self, adapter):
        return self._load(int(adapter.key))

    def drop_adapters(self, keys):
        self.drop_images(list(map(int, keys)))

    async def propose_weights(self, content):
        await self.ping()
        self._proposed = weights_in(content)
        return "they do not fit" if self._proposed is None else ""

    async def switch_weights(self):
        await self._in_turn(setattr, self._runner, "weights", self._proposed)
        self.fingerprint = str(self._proposed)

    async def set_awake(self, weights, cache):
        await self._in_turn(setattr, self, "_is_awake", weights and cache)
        if not cache:
            await self._in_turn(self._runner.cache.clear)

    async def ping(self):
        await self._in_turn(int)

    async def pulse(self, wait_s):
        return await Call(self._world.network).send(self.process, self._pulse, wait_s)

    async def _pulse(self, wait_s):
        await asyncio.sleep(wait_s)
        return self._num_layers

    def kill(self):
        self.was_harmed = True
        self.process.kill()

    def close(self):
        self._world.note_failure(self._engine)
        self.process.kill()
        self._world.serve.replace(self._engine, after_s=self._world.draw.random() / 2)


class Engine:
    def __init__(self, world, name, weights):
        self.name = name
        self.weights = weights
        self.process = Process(world.network, name)
        self.workers = Workers(world, self, weights)
        self.core = self.process.run(EngineCore, name, self.workers, world.settings)
        self.scheduler = self.core._scheduler
        self.is_leaving = False

    def kill(self):
        self.process.kill()
        self.workers.kill()


class Serve:
    """It lists engines, replaces those that fail, and sends a call elsewhere if its replica has gone."""

    def __init__(self, world):
        self._world = world
        self.engines = []
        self._listed = {}
        self._queued = []
        self.num_starting = 0

    def names(self):
        return list(self._listed)

    def listed(self):
        return list(self._listed.values())

    def add(self, weights):
        if self._world.trainer:
            self.num_starting += 1
            Process(self._world.network, "Serve").start(self._start_follower())
        else:
            self._list(self._new_engine(weights))

    def _new_engine(self, weights):
        self.engines.append(Engine(self._world, f"engine {len(self.engines)}", weights))
        return self.engines[-1]

    async def _start_follower(self):
        """The weights may change again while it loads those that it was told of."""
        world = self._world
        follower = world.trainer.follower(f"follower {world.draw.random()}")
        weights = (await follower.peek()).weights
        await asyncio.sleep(world.draw.choice([0, 0, 0.3]))
        engine = self._new_engine(weights_in(weights and weights.content))
        await engine.process.start(follow(engine.core, engine.workers, follower, weights, Place("", None)))
        self.num_starting -= 1
        self._list(engine)

    def _list(self, engine):
        self._listed[engine.name] = engine
        self._world.note(f"{engine.name} starts")
        queued = self._queued
        self._queued = []
        for route in queued:
            route()

    def replace(self, engine, after_s=0):
        if not engine.is_leaving:
            engine.is_leaving = True
            self._world.network.after(after_s, self._stop, engine)

    def _stop(self, engine):
        world = self._world
        del self._listed[engine.name]
        world.network.after(world.settings.shutdown_timeout, engine.kill)
        world.network.after(world.draw.random() / 2, self.add, engine.weights)

    def call(self, name, method, *arguments):
        self._route(call := Call(self._world.network), name, method, arguments)
        return call

    def _route(self, call, name, method, arguments):
        living = {key: engine for key, engine in self._listed.items() if not engine.process.is_dead}
        if engine := living.get(name) or next(iter(living.values()), None):
            if method == "generate":
                self._world.note_attempt(arguments[0], engine)
            call.send(engine.process, getattr(engine.core, method), *arguments, replica=name)
        else:
            self._queued.append(partial(self._route, call, name, method, arguments))


class Output:
    """A handle to an OrderedOutput. Messages of chunks are split, repeated and dropped on the way."""

    def __init__(self, world, name):
        self._world = world
        self.process = Process(world.network, name)
        self.actor = OrderedOutput()
        for method in ("open", "close", "close_choice", "take"):
            setattr(self, method, SimpleNamespace(remote=partial(self._call, getattr(self.actor, method))))
        self.put = SimpleNamespace(remote=self._put)

    def _call(self, method, *arguments):
        return Call(self._world.network).send(self.process, method, *arguments)

    def _put(self, chunks):
        world = self._world
        draw = self._world.draw
        if chunks and world.drops:
            world.note(f"{len(chunks)} chunks are dropped")
            call = Call(world.network)
            is_silent = world.drops.pop()
            call.answer([], None if is_silent else Lost("the connection broke"))
            return call
        if chunks and draw.random() < world.repeats:
            chunk = draw.choice(chunks)
            skip = draw.randrange(len(chunk.records))
            self._call(
                self.actor.put, [chunk._replace(start=chunk.start + skip, records=chunk.records[skip:])]
            )
        return self._call(self.actor.put, chunks)


class Ingress:
    def __init__(self, world, name):
        self._world = world
        self.name = name
        self.outputs = []
        self.process = Process(world.network, name)
        settings = world.settings
        self.incidents = Incidents()
        self.receiver = self.process.run(Receiver, self, settings.health_timeout_s, self.incidents)
        self.router = self.process.run(
            EngineRouter, world.serve, config_hash_of(world.config, settings), settings
        )
        self.client = self.process.run(EngineClient, self.router, self.receiver, self.incidents, settings, 1)

    def start(self):
        self.outputs.append(Output(self._world, f"{self.name}'s output actor {len(self.outputs)}"))
        return self.outputs[-1]

    def kill(self, output):
        output.process.kill()

    def die(self):
        self.process.kill()
        self.outputs[-1].process.kill()
