"""The executor interface: how an engine calls its workers, wherever they run."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any

from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.grammar import CompiledGrammar
from seriatim.workers.protocol.images import ImageFile
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, SchedulerOutput

_GRAMMAR_POLL_S = 0.01


class Executor(ABC):
    """An engine's workers, which have loaded the model and made their caches.

    `config` has the limits that their devices settled.
    """

    config: WorkerConfig
    num_blocks: int
    fingerprint: str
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
        return _of_rank_0(self.collective_rpc("execute", plan))

    async def ping(self) -> None:
        """Wait until every rank has finished all that it was sent before."""
        await self.collective_rpc("ping")

    async def load_grammar(self, compiled: CompiledGrammar) -> None:
        """A worker loads it beside its steps, and its calls run in turn, so it has to be asked again."""
        await self.collective_rpc("add_grammar", compiled)
        while not all(await self.collective_rpc("has_grammar", compiled.key)):  # noqa: ASYNC110
            await asyncio.sleep(_GRAMMAR_POLL_S)

    def drop_grammars(self, keys: Sequence[str]) -> None:
        self.collective_rpc("drop_grammars", keys)

    def drop_images(self, keys: Sequence[str]) -> None:
        self.collective_rpc("drop_images", keys)


async def _of_rank_0(replies: Awaitable[list[Any]]) -> Any:
    return (await replies)[0]
