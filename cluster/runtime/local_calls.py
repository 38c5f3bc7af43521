"""Actor calls that go over a channel when the actor is on this node, and through Ray when it is not.

They fail with Ray's own errors, so a caller need not know which way a call went.
"""

import asyncio
import itertools
import pickle
import socket
import traceback
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from seriatim.workers import channel

_CALLERS: dict[str, "Caller"] = {}  # By address. A process has one event loop that makes calls.


class Caller(channel.End):
    """Sends calls as (number, method, arguments), and takes answers as (number, value, error)."""

    def __init__(self, connection: socket.socket, forget: Callable[[], object] = lambda: None) -> None:
        super().__init__(connection)
        self._forget = forget
        self._numbers = itertools.count()
        self._open: dict[int, asyncio.Future[Any]] = {}

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        number = next(self._numbers)
        answer = self._open[number] = self._loop.create_future()
        if self.is_closed:
            self.on_close()
        else:
            self.send((number, method, arguments))
        return answer

    def on_message(self, message: tuple[int, Any, Exception | None]) -> None:
        number, value, error = message
        if (answer := self._open.pop(number)).cancelled():
            return
        if error is None:
            answer.set_result(value)
        else:
            answer.set_exception(error)
            answer.exception()  # As with Ray, a call need not be awaited.

    def on_close(self) -> None:
        self._forget()
        for number in list(self._open):
            self.on_message((number, None, RayActorError(error_msg="the actor's process has ended")))


class _Callee(channel.End):
    def __init__(self, actor: object) -> None:
        super().__init__()
        self._actor = actor
        self._tasks: set[asyncio.Task[None]] = set()

    def on_message(self, message: tuple[int, str, tuple[Any, ...]]) -> None:
        task = self._loop.create_task(self._answer(*message))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def on_close(self) -> None:
        pass

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            self.send((number, await getattr(self._actor, method)(*arguments), None))
        except Exception as error:
            self.send((number, None, RayTaskError(method, traceback.format_exc(), error)))


async def serve_calls(actor: object, address: str) -> asyncio.Server:
    """From inside an async actor, answer the calls of `NearbyActor`s."""
    return await asyncio.get_running_loop().create_unix_server(
        partial(_Callee, actor), sock=channel.listen(address)
    )


_unpickled = lru_cache(64)(pickle.loads)


class NearbyActor:
    """A handle to an async actor that serves calls at `address`. Its calls may overtake one another.

    The actor lives until it is killed, or until the process that made it ends.
    """

    def __init__(self, handle: Any, address: str) -> None:
        self.address = address
        # Or Ray would count its holders in every call that passes it.
        self._handle = ray.cloudpickle.dumps(handle)

    @property
    def handle(self) -> Any:
        return _unpickled(self._handle)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NearbyActor) and other.address == self.address

    def __hash__(self) -> int:
        return hash(self.address)

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return SimpleNamespace(remote=partial(self._call, method))

    def _call(self, method: str, *arguments: Any) -> Awaitable[Any]:
        if self.address not in _CALLERS and (connection := channel.connect(self.address)):
            _CALLERS[self.address] = Caller(connection, partial(_CALLERS.pop, self.address, None))
        if caller := _CALLERS.get(self.address):
            return caller.call(method, *arguments)
        through_ray: Awaitable[Any] = getattr(self.handle, method).remote(*arguments)
        return through_ray
