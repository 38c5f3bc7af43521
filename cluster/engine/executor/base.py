"""The executor interface: how an engine calls its workers, wherever they run."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any

from seriatim.cluster.config.hashes import engine_fingerprint
from seriatim.cluster.protocol.errors import unfit_adapter
from seriatim.cluster.protocol.state import Adapter
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.grammar import CompiledGrammar
from seriatim.workers.protocol.images import ImageFile
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, SchedulerOutput

_POLL_S = 0.01


class Executor(ABC):
    """An engine's workers, which have loaded the model and made their caches.

    `config` has the limits that their devices settled.
    """

    config: WorkerConfig
    num_blocks: int
    fingerprint: str
    tower_identity: str | None = None
    min_plan_s = 0.003  # A shorter plan would spend much of its time on the way.

    @abstractmethod
    def collective_rpc(self, method: str, *arguments: Any) -> Awaitable[list[Any]]:
        """Call a method of `WorkerBase` on every rank. Await their return values, or drop them.

        Each rank runs its calls in the order in which they were made.
        """

    @abstractmethod
    async def load_image(self, image: ImageFile) -> None:
        """Encode it, so that any later plan finds its embeddings on every rank."""

    @abstractmethod
    async def pulse(self, wait_s: float) -> int:
        """After that long, a count that rises with each layer that any rank runs. It raises if one dies."""

    @abstractmethod
    def close(self) -> None: ...

    def execute(self, plan: SchedulerOutput | None) -> Coroutine[Any, Any, ModelRunnerOutput | None]:
        """Send a plan now. The result is that of `ModelRunner.execute`."""
        return _of_last_rank(self.collective_rpc("execute", plan))

    async def ping(self) -> None:
        """Wait until every rank has finished all that it was sent before."""
        await self.collective_rpc("ping")

    async def load_grammar(self, compiled: CompiledGrammar) -> None:
        """A worker loads it beside its steps, and its calls run in turn, so it has to be asked again."""
        await self.collective_rpc("add_grammar", compiled)
        while not all(await self.collective_rpc("has_grammar", compiled.key)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    async def load_adapter(self, adapter: Adapter) -> None:
        await self.collective_rpc("add_adapter", adapter.key, adapter.files)
        if problem := await self._verdict("adapter_verdict", adapter.key):
            raise unfit_adapter(adapter.name, problem)

    def drop_adapters(self, keys: Sequence[str]) -> None:
        self.collective_rpc("drop_adapters", keys)

    async def propose_weights(self, content: Any) -> str:
        """Returns what is wrong with a `WeightSet`, if anything. With None, the last proposal is dropped."""
        await self.collective_rpc("propose_weights", content, self.tower_identity is not None)
        return "" if content is None else await self._verdict("weights_verdict")

    async def switch_weights(self) -> None:
        """To those last proposed."""
        self._take_fingerprint(await self.collective_rpc("switch_weights"))

    async def set_awake(self, weights: bool, cache: bool) -> None:
        self._take_fingerprint(await self.collective_rpc("set_awake", weights, cache))

    def _take_fingerprint(self, of_ranks: list[str]) -> None:
        if len(set(of_ranks)) > 1:
            raise RuntimeError("the workers' nodes differ in their weights")
        self.fingerprint = engine_fingerprint(of_ranks[0], self.tower_identity)

    async def _verdict(self, method: str, *arguments: Any) -> str:
        while None in (verdicts := await self.collective_rpc(method, *arguments)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        return next(filter(None, verdicts), "")

    def drop_grammars(self, keys: Sequence[str]) -> None:
        self.collective_rpc("drop_grammars", keys)

    def drop_images(self, keys: Sequence[str]) -> None:
        self.collective_rpc("drop_images", keys)


async def _of_last_rank(replies: Awaitable[list[Any]]) -> Any:
    return (await replies)[-1]
