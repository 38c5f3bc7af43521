"""The coordinator's record of who follows it, and the wait for them all to apply a change."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from seriatim.cluster.protocol.state import Report, ServerState
from seriatim.cluster.runtime.timeouts import beat_s

# "foreign" is for a follower of another deployment, as in a redeploy. "forgotten" asks for the follower's
# state.
Answer = ServerState | Literal["foreign", "forgotten"] | None
_GRACE_BEATS = 2


class Members:
    """The state, and its followers' reports.

    A follower holds a lease of `lease_s` from each report. A change is complete once every follower has
    applied it or has lost its lease. An engine with no lease computes nothing, so none can serve what was
    replaced.
    """

    def __init__(self, deployment_id: str, lease_s: float, state: ServerState) -> None:
        self.state = state
        self.on_inherited: Callable[[], object] = lambda: (
            None
        )  # When it takes over a lost coordinator's state.
        self._deployment_id = deployment_id
        self._lease_s = lease_s
        self._beat_s = beat_s(lease_s)
        self._reports: dict[str, tuple[float, Report]] = {}
        self._news = asyncio.Event()
        self._settled_at: float | None = None

    @property
    def engines(self) -> list[Report]:
        return [report for report in self._live() if report.place]

    async def settled(self) -> None:
        """A coordinator may have taken the place of a lost one.

        It first hears from whoever knows the state.
        """
        now = asyncio.get_running_loop().time()
        self._settled_at = self._settled_at or now + _GRACE_BEATS * self._beat_s
        await asyncio.sleep(self._settled_at - now)

    async def sync(self, report: Report, waits: bool) -> Answer:
        """The state, if the follower's is older, or None. With `waits`, it gives a change a beat to come."""
        if report.deployment_id != self._deployment_id:
            return "foreign"
        if report.known > self.state.revision:
            if report.state is None:
                return "forgotten"
            self.state = replace(report.state, proposal=None, revision=report.known + 1)
            self.on_inherited()
        if report.applied >= 0:
            _, last = self._reports.get(report.name, (0, report))
            latest = max(report, last, key=lambda each: each.applied)  # Calls may overtake each other.
            self._reports[report.name] = asyncio.get_running_loop().time(), latest
        self._tell()
        await self.settled()
        if waits:
            await self.until(lambda: self.state.revision > report.known, self._beat_s)
        return self.state if self.state.revision > report.known else None

    def leave(self, name: str) -> None:
        self._reports.pop(name, None)
        self._tell()

    async def change(self, **changes: Any) -> None:
        self.state = replace(self.state, revision=self.state.revision + 1, **changes)
        self._tell()
        await self.applied()

    async def applied(self) -> None:
        await self.until(lambda: all(report.applied >= self.state.revision for report in self._live()))

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    with suppress(TimeoutError):  # A lease ends with no news.
                        async with asyncio.timeout(self._beat_s):
                            await self._news.wait()

    def _tell(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    def _live(self) -> list[Report]:
        oldest = asyncio.get_running_loop().time() - self._lease_s
        self._reports = {name: each for name, each in self._reports.items() if each[0] >= oldest}
        return [report for _, report in self._reports.values()]
