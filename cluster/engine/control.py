"""Puts the server's state into effect on one engine: pauses, sleep, and new weights."""

from seriatim.cluster.control.follower import Follower
from seriatim.cluster.engine.core import EngineCore
from seriatim.cluster.engine.executor.base import Executor
from seriatim.cluster.protocol.state import Place, ServerState, Weights


class EngineControl:
    """The workers have started on `weights`, awake and with an empty cache."""

    def __init__(self, core: EngineCore, workers: Executor, weights: Weights | None = None) -> None:
        self._core = core
        self._workers = workers
        self._applied = ServerState(weights=weights)
        self._proposed: int | None = None
        self._refusal = ""

    async def apply(self, state: ServerState) -> str:
        """From whichever state it last had. Returns what is wrong with the proposal, if anything."""
        old = self._applied
        core = self._core
        is_new = state.version.number != old.version.number
        if state.halt and not old.halt:
            await core.halt(state.halt)
        if is_new and (refusal := await self._propose(state.weights)):
            raise RuntimeError(f"the current weights cannot be loaded: {refusal}")
        resets_cache = is_new or state.freed != old.freed or state.cache_epoch != old.cache_epoch
        if resets_cache:
            await core.halt("keep")
            await self._set_awake(state.freed | old.freed)
            if is_new:
                await self._workers.switch_weights()
                self._proposed = None
            await self._set_awake(state.freed)
        core.set_version(state.version, resets_cache)
        self._applied = state
        if not state.halt:
            core.carry_on()
        return await self._propose(state.proposal)

    async def _set_awake(self, freed: frozenset[str]) -> None:
        await self._workers.set_awake("weights" not in freed, "kv_cache" not in freed)

    async def _propose(self, weights: Weights | None) -> str:
        if (number := weights.number if weights else None) != self._proposed:
            self._refusal = await self._workers.propose_weights(weights.content if weights else None)
            self._proposed = number
        return self._refusal


async def follow(
    core: EngineCore, workers: Executor, follower: Follower, weights: Weights | None, place: Place
) -> None:
    """Return once the engine has the latest state. It then keeps to the coordinator until it fails."""
    core.is_current = lambda: follower.is_current
    await follower.join(EngineControl(core, workers, weights).apply, place, core.launch)
    core.run_until_failure(follower.follow(), follower.leave)
