"""Makes each change to a running server, one at a time and on every replica."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from ray.exceptions import RayError

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.control.members import Answer, Members
from seriatim.cluster.control.sources import Put, lower_priority, open_adapter, read_folder
from seriatim.cluster.protocol.errors import RequestError, bad_field, unavailable
from seriatim.cluster.protocol.state import MEMORY_TAGS, Adapter, PauseMode, Report, ServerState, Weights
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.runtime.log import logger
from seriatim.workers.protocol.tensors import TensorData, WeightSet, fetched

_P = ParamSpec("_P")
_T = TypeVar("_T")
_FREED_AT_LEVEL = (frozenset[str](), frozenset({"kv_cache"}), MEMORY_TAGS)


def refused_update(problem: str) -> RequestError:
    return RequestError(f"the weights were not updated: {problem}", code="weight_update_refused")


def in_turn(
    method: Callable[Concatenate[Any, _P], Awaitable[_T]],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T | RequestError]]:
    """A change runs alone, and to its end even if its caller leaves.

    A refusal is returned, so Serve logs none.
    """

    @wraps(method)
    async def change(self: Any, /, *arguments: _P.args, **named: _P.kwargs) -> _T | RequestError:
        async def run() -> _T | RequestError:
            async with self._turn:
                await self._members.settled()
                try:
                    return await method(self, *arguments, **named)
                except RequestError as error:
                    return error

        return await asyncio.shield(self._background.start(run()))  # type: ignore[no-any-return]

    return change


class Coordinator:
    """Holds the server's state, with its weights and adapters, which `put` stores where workers can get them.

    Make it outside any request. It raises RequestError if an adapter of the settings cannot be read.
    """

    def __init__(self, settings: Settings, deployment_id: str, put: Put = lambda value: value) -> None:
        self._settings = settings
        self._put = put
        self._turn = asyncio.Lock()
        self._background = Background()
        self._reader = ThreadPoolExecutor(1, "adapters", lower_priority)
        adapters = {
            each.name: open_adapter(each.name, each.path, settings, put) for each in settings.lora_modules
        }
        self._members = Members(deployment_id, settings.health_timeout_s, ServerState(adapters=adapters))
        self._members.on_inherited = lambda: self._background.start(self._read_adapters_again())
        self._open_update: dict[str, TensorData] | None = None
        self._update_failure: str | None = None

    async def sync(self, report: Report, waits: bool) -> Answer:
        return await self._members.sync(report, waits)

    async def leave(self, name: str) -> None:
        self._members.leave(name)

    async def state(self) -> ServerState:
        await self._members.settled()
        return self._members.state

    @in_turn
    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        state = self._members.state
        await self._members.change(pause=state.pause or mode, cache_epoch=state.cache_epoch + clear_cache)

    @in_turn
    async def resume(self) -> None:
        await self._members.change(pause=None)

    @in_turn
    async def sleep(self, level: int, mode: PauseMode) -> None:
        state = self._members.state
        await self._members.change(sleep=state.sleep or mode, freed=state.freed | _FREED_AT_LEVEL[level])

    @in_turn
    async def wake_up(self, tags: Collection[str]) -> bool:
        """With no tags, all of it. Returns whether it is now awake."""
        state = self._members.state
        freed = state.freed - set(tags or MEMORY_TAGS)
        await self._members.change(sleep=state.sleep if freed else None, freed=freed)
        return not freed

    @in_turn
    async def reset_prefix_cache(self) -> None:
        await self._members.change(cache_epoch=self._members.state.cache_epoch + 1)

    @in_turn
    async def set_label(self, label: str) -> None:
        await self._members.change(label=label)

    @in_turn
    async def reload_weights(self, path: str | None, label: str | None) -> None:
        """The folder is copied, so the trainer may overwrite it at once.

        With none, it is the server's own.
        """
        try:
            version = await asyncio.to_thread(read_folder, path, self._settings, self._put)
        except ValueError as error:
            raise refused_update(str(error)) from None
        await self._switch_to(version, label)

    @in_turn
    async def start_weight_update(self) -> None:
        """It drops one that was never finished."""
        self._open_update = {}
        self._update_failure = None

    @in_turn
    async def add_tensors(self, tensors: Mapping[str, TensorData], label: str | None = None) -> None:
        """To the open update. With none open, they are a whole one."""
        stored = await asyncio.to_thread(
            lambda: {name: replace(each, data=self._put(each.data)) for name, each in tensors.items()}
        )
        await self._add(stored, label)

    @in_turn
    async def fail_weight_update(self, problem: str) -> None:
        self._fail(problem)

    @in_turn
    async def finish_weight_update(self, label: str | None) -> None:
        tensors, self._open_update = self._open_update, None
        if tensors is None:
            raise refused_update("no update is open; call start_weight_update first")
        if self._update_failure or not tensors:
            raise refused_update(self._update_failure or "it has no tensors")
        await self._push(tensors, label)

    @in_turn
    async def read_adapter(self, name: str, path: str, may_replace: bool) -> Adapter:
        """`add_adapter` then gives it the name, once an engine has found that it fits."""
        self._check_name(name, may_replace)
        return await self._open_adapter(name, path)

    @in_turn
    async def add_adapter(self, adapter: Adapter, may_replace: bool) -> None:
        self._check_name(adapter.name, may_replace)
        await self._members.change(adapters={**self._members.state.adapters, adapter.name: adapter})

    @in_turn
    async def remove_adapter(self, name: str) -> None:
        adapters = dict(self._members.state.adapters)
        if adapters.pop(name, None) is None:
            raise RequestError(
                f"lora_name: there is no adapter {name[:200]!r}", "lora_name", 404, "model_not_found"
            )
        await self._members.change(adapters=adapters)

    @in_turn
    async def _read_adapters_again(self) -> None:
        """A lost coordinator's copies went with it. Files that have changed since cannot take their place."""
        adapters = dict(self._members.state.adapters)
        for name, lost in adapters.items():
            try:
                found = await self._open_adapter(name, lost.path)
            except RequestError:
                found = None
            if found and found.key == lost.key:
                adapters[name] = found
            else:
                logger.warning("The adapter %r was lost with a coordinator; load it again", name)
        if adapters:
            await self._members.change(adapters=adapters)

    async def _open_adapter(self, name: str, path: str) -> Adapter:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._reader, open_adapter, name, path, self._settings, self._put)

    def _check_name(self, name: str, may_replace: bool) -> None:
        if name in self._settings.model_names:
            raise bad_field("lora_name", f"{name!r} is the name of the model")
        if name in self._members.state.adapters and not may_replace:
            raise bad_field(
                "lora_name", f"the adapter {name!r} has already been loaded; load_inplace replaces it"
            )

    def _fail(self, problem: str) -> None:
        if self._open_update is not None:
            self._open_update = {}
            self._update_failure = problem

    async def _add(self, tensors: dict[str, TensorData], label: str | None) -> None:
        if self._open_update is None:
            await self._push(tensors, label)
        else:
            self._open_update |= tensors

    async def _push(self, tensors: dict[str, TensorData], label: str | None) -> None:
        current = await asyncio.to_thread(self._current)
        config = self._settings.weight_transfer_config
        if config and config.allow_partial_updates:
            kept = {name: each for name, each in current.pushed.items() if name not in tensors}
            await self._switch_to(WeightSet(current.checkpoint, kept | tensors), label)
        else:
            await self._switch_to(WeightSet(current.checkpoint, tensors, covers_all=True), label)

    def _current(self) -> WeightSet:
        weights = self._members.state.weights
        try:
            current: WeightSet = fetched(weights.content) if weights else WeightSet()
        except RayError:  # They were lost with an earlier coordinator.
            config = self._settings.weight_transfer_config
            if config and config.allow_partial_updates:
                raise refused_update(
                    "the copy of the current ones was lost; reload them from a folder"
                ) from None
            return WeightSet()
        return current

    async def _switch_to(self, version: WeightSet, label: str | None) -> None:
        """Only once every engine has checked it, and at least one is still there to say so."""
        members = self._members
        proposal = Weights(members.state.revision + 1, await asyncio.to_thread(self._put, version))
        await members.change(proposal=proposal)

        def verdicts() -> list[str]:
            return [each.refusal for each in members.engines if each.applied >= proposal.number]

        await members.until(verdicts, self._settings.failover_timeout_s)
        if not (found := verdicts()) or any(found):
            await members.change(proposal=None)
            raise (
                refused_update(max(found))
                if found
                else unavailable("no engine is running to take the weights")
            )
        await members.change(weights=proposal, proposal=None, label=label or members.state.label)
        logger.info("The weights were updated%s", f" to version {label!r}" if label else "")
