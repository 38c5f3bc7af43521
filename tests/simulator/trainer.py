"""The coordinator, and a trainer that pauses the engines, puts them to sleep and changes their weights."""

import asyncio

from seriatim.cluster.control.coordinator import Coordinator
from seriatim.cluster.control.follower import Follower
from seriatim.cluster.protocol.errors import RequestError
from seriatim.workers.protocol.tensors import TensorData
from tests.simulator.machine import Call, Lost, Process
from tests.simulator.model import require

_UNFIT = "unfit"


def weights_in(content):
    """The fake model's weights are a number. None stands for some that do not fit."""
    if content is None:
        return 0
    return None if _UNFIT in content.pushed else content.pushed["weights"].shape[0]


class Trainer:
    """It makes one call at a time. `weights` and `is_halted` are what its answers have promised."""

    def __init__(self, world):
        self._world = world
        self._process = Process(world.network, "trainer")
        self._turn = asyncio.Lock()
        self._tasks = []
        self._num_updates = 0
        self.weights = 0
        self.is_halted = False
        self.has_aborted = False
        self._start_coordinator()

    @property
    def is_done(self):
        return all(task.done() and not task.result() for task in self._tasks)

    def _start_coordinator(self):
        self._home = Process(self._world.network, "coordinator")
        self.coordinator = self._home.run(Coordinator, self._world.settings, "deployment")

    def replace_coordinator(self):
        self._home.kill()
        self._start_coordinator()

    def follower(self, name):
        return Follower(self._call, "deployment", name, self._world.settings.health_timeout_s)

    def _call(self, method, *arguments):
        return Call(self._world.network).send(self._home, getattr(self.coordinator, method), *arguments)

    async def _insist(self, method, *arguments):
        while True:
            try:
                return await self._call(method, *arguments)
            except Lost:
                await asyncio.sleep(0.1)

    def start(self, method, *arguments):
        async def in_turn():
            async with self._turn:
                await method(*arguments)

        self._tasks.append(self._process.start(in_turn()))

    async def update(self, fits=True):
        self._num_updates += 1
        tensors = {"weights" if fits else _UNFIT: TensorData((self._num_updates,), "U8", "", None)}
        answer = await self._insist("add_tensors", tensors)
        self._world.note(f"update {self._num_updates}: {answer or 'done'}")
        require(isinstance(answer, RequestError) != fits, f"an update was answered with {answer}")
        self.weights = self._num_updates if fits else self.weights

    async def halt(self, stop, go_on, mode):
        """`stop` and `go_on` are each a method and its arguments."""
        draw = self._world.draw
        self.has_aborted |= mode == "abort"
        await self._insist(*stop)
        self.is_halted = True
        await (self.update() if draw.random() < 0.6 else asyncio.sleep(draw.choice([0.1, 2])))
        self.is_halted = False
        await self._insist(*go_on)
