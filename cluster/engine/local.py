"""A scheduler and a model runner in one process, with no Ray."""

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from seriatim.cluster.engine.executor.in_process import InProcessExecutor
from seriatim.cluster.engine.scheduler.scheduler import Progress, Scheduler
from seriatim.cluster.protocol.errors import unfit_adapter
from seriatim.cluster.protocol.request import EngineRequest
from seriatim.cluster.protocol.state import Adapter
from seriatim.workers.protocol.scheduler_output import SchedulerOutput, TokenRecord
from seriatim.workers.runner.model_runner import ModelRunner

if TYPE_CHECKING:
    from seriatim.workers.vision.tower import Tower


class LocalEngine:
    """An engine that its caller steps, with no event loop. Plans are made `depth` ahead of their results."""

    def __init__(
        self,
        runner: ModelRunner,
        depth: int = 2,
        max_passes: int = 1,
        prefix_caching: bool = True,
        tower: "Tower | None" = None,
        max_adapters: int = 32,
    ) -> None:
        self.runner = runner
        self.tower = tower
        self.executor = InProcessExecutor(runner, tower)
        self.fingerprint = self.executor.fingerprint
        self.scheduler = Scheduler(runner.config, runner.num_blocks, self.fingerprint, prefix_caching)
        self._max_adapters = max_adapters
        self._adapters: list[str] = []  # Least recently used first.
        self._depth = depth
        self._max_passes = max_passes
        self._unsent: deque[SchedulerOutput] = deque()

    def add(self, request: EngineRequest) -> None:
        if request.grammar is not None:
            self.executor.collective_rpc("add_grammar", request.grammar)
        for image in request.images:
            self.executor.encode_image(image)
        if request.adapter is not None:
            self.load_adapter(request.adapter)
        self.scheduler.add(request)

    def load_adapter(self, adapter: Adapter) -> None:
        """Unless it is held already.

        Idle ones make room. It raises RequestError for one that does not fit.
        """
        call = self.executor.collective_rpc
        if adapter.key not in self._adapters:
            call("add_adapter", adapter.key, adapter.files)
            if problem := call("adapter_verdict", adapter.key, True).result()[0]:
                call("drop_adapters", [adapter.key])
                raise unfit_adapter(adapter.name, problem)
        self._adapters = [*(key for key in self._adapters if key != adapter.key), adapter.key]
        if idle := set(self._adapters[: -self._max_adapters]) - self.scheduler.adapters_in_use():
            call("drop_adapters", list(idle))
            self._adapters = [key for key in self._adapters if key not in idle]

    def step(self) -> Progress | None:
        """Settle one plan, or return None when idle."""
        in_flight = self.scheduler.in_flight
        while len(in_flight) < self._depth and (plan := self.scheduler.schedule(self._max_passes)):
            self._unsent.append(plan)
        while in_flight:
            plan = self._unsent.popleft() if self._unsent else None
            if result := self.executor.collective_rpc("execute", plan).result()[0]:
                return self.scheduler.update_from_output(result)
        return None

    def generate(self, requests: Iterable[EngineRequest]) -> dict[str, list[list[TokenRecord]]]:
        """Run the requests to their ends, and return the records of each one's choices."""
        logs: dict[str, list[list[TokenRecord]]] = {}
        for request in requests:
            self.add(request)
            logs[request.request_id] = [[] for _ in request.choices]
        while progress := self.step():
            for chunk in progress.chunks:
                logs[chunk.request_id][chunk.choice] += chunk.records
        return logs
