"""An engine's or an ingress's end of the coordinator."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from seriatim.cluster.control.members import Answer
from seriatim.cluster.protocol.errors import brief
from seriatim.cluster.protocol.state import Place, Report, ServerState
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.timeouts import answer_to, beat_s

Call = Callable[..., Awaitable[Any]]  # Of one of the coordinator's methods, by its name.
Apply = Callable[[ServerState], Awaitable[str]]  # Returns what is wrong with the state's proposal.


def calling(handle: Any) -> Call:
    """Through a Serve handle."""
    return lambda method, *arguments: getattr(handle, method).remote(*arguments)


class Follower:
    """Keeps one call open to the coordinator, which renews its lease, and applies each state that it gets."""

    def __init__(self, call: Call, deployment_id: str, name: str, lease_s: float) -> None:
        self._call = call
        self._identity = deployment_id, name
        self._lease_s = lease_s
        self._place: Place | None = None
        self.state = ServerState(revision=-1)
        self._applied = -1
        self._refusal = ""
        self._valid_until = 0.0
        self._needed = 0  # The first revision that it was given after its lease had run out.
        self._news = asyncio.Event()
        self._on_renewal: Callable[[], None] = lambda: None
        self._is_foreign = False

    @property
    def is_current(self) -> bool:
        """Whether no change can have been completed without it."""
        return self._is_foreign or (
            asyncio.get_running_loop().time() < self._valid_until and self._applied >= self._needed
        )

    async def peek(self) -> ServerState:
        """The state, for one that has yet to start. Nothing waits for it."""
        while self.state.revision < 0:
            if not await self._sync(False) or self._is_foreign:
                await asyncio.sleep(beat_s(self._lease_s))
        return self.state

    async def join(
        self, apply: Apply, place: Place | None = None, on_renewal: Callable[[], None] = lambda: None
    ) -> None:
        """Apply the latest state. Call `follow` next."""
        self._apply = apply
        self._place = place
        self._on_renewal = on_renewal
        await self.peek()
        await self._sync(False)
        await self._apply_latest()

    async def follow(self) -> NoReturn:
        """It raises what applying a state raised. The lease is renewed however long that takes."""
        renewing = asyncio.create_task(self._renew())
        try:
            while True:
                while self._applied == self.state.revision:
                    self._news.clear()
                    await self._news.wait()
                await self._apply_latest()
        finally:
            renewing.cancel()

    async def leave(self) -> None:
        """So that no change waits for its lease to run out."""
        self._valid_until = 0
        try:
            await answer_to(self._call("leave", self._identity[1]))
        except Exception as error:
            logger.debug("The coordinator did not answer: %s", brief(error))

    async def _apply_latest(self) -> None:
        state = self.state
        self._refusal = await self._apply(state)
        self._applied = state.revision
        await self._sync(False)

    async def _renew(self) -> NoReturn:
        while True:
            if not await self._sync(True) or self._is_foreign:
                await asyncio.sleep(beat_s(self._lease_s))

    async def _sync(self, waits: bool, with_state: bool = False) -> bool:
        now = asyncio.get_running_loop().time
        sent = now()
        state = self.state if with_state else None
        report = Report(
            *self._identity, self._place, self.state.revision, self._applied, self._refusal, state
        )
        try:
            async with asyncio.timeout(self._lease_s):
                answer: Answer = await answer_to(self._call("sync", report, waits))
        except Exception as error:
            logger.debug("The coordinator did not answer: %s", brief(error))
            return False
        if answer == "forgotten":
            return await self._sync(False, with_state=True)
        self._is_foreign = answer == "foreign"
        if isinstance(answer, ServerState) and answer.revision > self.state.revision:
            self.state = answer
            self._news.set()
        if now() >= self._valid_until:
            self._needed = self.state.revision
        if report.applied >= 0:
            self._valid_until = max(self._valid_until, sent + self._lease_s)
        self._on_renewal()
        return True
