"""An ingress replica's view of the engines: which there are, which of them answer, and whose turn it is."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, Protocol

from seriatim.cluster.client.routing.policy import POLICIES
from seriatim.cluster.client.routing.replica import EngineReplica
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.errors import brief, unavailable
from seriatim.cluster.protocol.outcome import PrefixHashes
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.timeouts import answer_to, beat_s, num_beats

_LATE_BEATS = 3  # An engine this silent gets new requests only if all are.
_ROUND_S = 0.1  # After a failure, how long every other engine has to answer before one is chosen.
_OTHER_MODEL = "an engine serves another model or has other limits, as in a redeploy"


class Deployment(Protocol):
    """The Engine deployment: its replicas' names, and a way to call one."""

    def names(self) -> Collection[str]:
        """Those that Serve lists as running."""

    def call(self, name: str, method: str, *arguments: Any) -> Any:
        """Something to await or to cancel."""


class EngineRouter:
    """Picks the engine for each attempt.

    Make it outside any request. It asks each engine for its status once a beat.

    `limit_length` is told each engine's `max_model_len`, which with `auto` only the engine knows.
    """

    def __init__(
        self,
        deployment: Deployment,
        config_hash: str,
        settings: Settings,
        limit_length: Callable[[int], None] = lambda length: None,
    ) -> None:
        self._limit_length = limit_length
        self.deployment = deployment
        self._config_hash = config_hash
        self._settings = settings
        self.replicas: dict[str, EngineReplica] = {}
        self.fingerprint = ""  # Of the engine that was last heard from.
        self._round = 0
        self._turns = count(1)
        self._askers: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._news = asyncio.Event()
        self._background = Background()
        self._background.start(self._run())

    @property
    def failure(self) -> str | None:
        """Why no request could be answered now, if none could."""
        listed = [replica for replica in self.replicas.values() if not replica.has_left]
        if any(replica.is_ready for replica in listed):
            return None
        return listed[0].failure if listed else "no engine is running"

    def readiness(self) -> tuple[int, int]:
        """Of those that Serve lists, how many are ready and how many are not."""
        ready = [replica.is_ready for replica in self.replicas.values() if not replica.has_left]
        return sum(ready), len(ready) - sum(ready)

    async def ready(self) -> None:
        await self._wait_until(lambda: not self.failure)

    def recheck(self) -> int:
        """Ask every engine now, since what took one may have taken its neighbours. Returns the round."""
        self._round += 1
        for _, due in self._askers.values():
            due.set()
        return self._round

    async def refresh(self, seconds: float) -> None:
        """Wait up to that long for a new status from every engine that is ready."""
        since = self.recheck()
        await self._wait_until(lambda: self._able(None, 0) == self._able(None, since), seconds)

    async def choose(
        self,
        prefix_hashes: PrefixHashes,
        fingerprint: str | None,
        since: int,
        full: Collection[EngineReplica],
        length: int = 0,
        version: int | None = None,
        adapter: str | None = None,
    ) -> EngineReplica | None:
        """An engine that has answered since that round and takes that length, or None if all are full.

        It has that fingerprint, or weights of a later version than `version`.
        """
        able_at = partial(self._able, fingerprint, version=version)
        limit = self._settings.failover_timeout_s
        # Without this wait, every stream of a failed engine would go to whichever other answered first.
        await self._wait_until(lambda: able_at(0) == able_at(since), _ROUND_S)
        await self._wait_until(lambda: able_at(since, length), limit)
        if not (able := able_at(since, length)):
            reason = self.failure or "no engine has the fingerprint that this reply began with"
            if able_at(since):
                reason = f"no engine's KV cache holds this request's {length} tokens"
            raise unavailable(f"{reason}, and the request has waited failover_timeout_s, {limit:g} s")
        able = [replica for replica in able if replica not in full]
        prompt = [replica for replica in able if replica.silent_beats < _LATE_BEATS] or able
        return (
            POLICIES[self._settings.routing_policy](prompt, prefix_hashes, next(self._turns), adapter)
            if able
            else None
        )

    def _able(
        self, fingerprint: str | None, since: int, length: int = 0, version: int | None = None
    ) -> list[EngineReplica]:
        return [
            replica
            for replica in self.replicas.values()
            if replica.is_ready and replica.round >= since and length <= replica.max_model_len
            if fingerprint in (None, replica.fingerprint)
            or (version is not None and replica.version > version)
        ]

    async def _wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        if not condition():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not condition():
                        self._news.clear()
                        await self._news.wait()

    async def _run(self) -> None:
        timeout_s = self._settings.health_timeout_s
        while True:
            listed = self.deployment.names()
            for name in listed:
                if name not in self._askers:
                    replica = self.replicas.setdefault(name, EngineReplica(name))
                    due = asyncio.Event()
                    replica.has_left = False
                    self._askers[name] = self._background.start(self._ask(replica, due)), due
            for replica in list(self.replicas.values()):
                if replica.name not in listed and not replica.has_left:
                    replica.has_left = True
                    self._askers.pop(replica.name)[0].cancel()
                self._count_beat(replica)
            self.recheck()
            await asyncio.sleep(beat_s(timeout_s))

    def _count_beat(self, replica: EngineReplica) -> None:
        """One that has left cannot be asked. Serve ends it after shutdown_timeout, unless it is cut off."""
        timeout_s = self._settings.health_timeout_s
        limit_s = timeout_s + (self._settings.shutdown_timeout if replica.has_left else 0)
        replica.silent_beats += 1
        if replica.has_left and not replica.own_load:
            del self.replicas[replica.name]
        elif replica.silent_beats > num_beats(limit_s, timeout_s):
            reason = f"an engine gave no sign of life within health_timeout_s, {timeout_s:g} s"
            if replica.failure != reason:
                logger.error("Giving up on the engine %s: it has been silent for %g s", replica.name, limit_s)
            replica.give_up(reason)

    async def _ask(self, replica: EngineReplica, due: asyncio.Event) -> None:
        while True:
            due.clear()
            asked_in = self._round
            try:
                status = await answer_to(self.deployment.call(replica.name, "status", replica.num_prompts))
            except Exception as error:
                replica.failure = f"an engine was lost ({brief(error)})"
            else:
                if status.name != replica.name:
                    replica.failure = "an engine has left"
                elif status.config_hash != self._config_hash:
                    if replica.failure != _OTHER_MODEL:
                        logger.warning("Not using the engine %s: its model or limits differ", replica.name)
                    replica.failure = _OTHER_MODEL
                    replica.silent_beats = 0
                else:
                    replica.hear(status, asked_in)
            if replica.is_ready:
                self.fingerprint = replica.fingerprint
                self._limit_length(replica.max_model_len)
            self._news.set()
            await due.wait()
