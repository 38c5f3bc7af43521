"""The Python handle: Serve's own, wrapped so that a call outlives the ingress replica that took it."""

import asyncio
import time
from collections.abc import Callable, Generator
from functools import partial
from types import SimpleNamespace
from typing import Any

from ray.exceptions import RayActorError

from seriatim.cluster.protocol.errors import RequestError, shutting_down

_MOST_TRIES = 20  # In a row, with nothing received.
_PAUSE_S = 0.25


class Handle:
    """Wraps the handle that `serve.run` or `serve.get_app_handle` gives, and is called in the same way.

    If an ingress replica dies or stops under a call, the call is sent again, and a stream goes on from its
    last event.
    """

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def options(self, **options: Any) -> "Handle":
        return Handle(self._handle.options(**options))

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return SimpleNamespace(remote=partial(self._call, method))

    def _call(self, method: str, *arguments: Any, **named: Any) -> "Call | Stream":
        if not (method.endswith("_stream") or method == "resume_response"):
            unary = getattr(self._handle.options(stream=False), method)
            return Call(lambda _: unary.remote(*arguments, **named))
        streaming = self._handle.options(stream=True).with_event_ids
        return Stream(lambda last_id: streaming.remote(method, last_id, *arguments, **named))


class _Attempts:
    """One call to Serve after another. `send` takes the id of the last event received."""

    def __init__(self, send: Callable[[str | None], Any]) -> None:
        self._send = send
        self._last_id: str | None = None
        self._num_tries = 1
        self._is_cancelled = False
        self._current = send(None)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._current.cancel()

    def _check_retry(self, error: Exception) -> None:
        """Raise the error, unless another replica could do better."""
        is_stopping = isinstance(error, RequestError) and error.message == shutting_down().message
        is_lost = isinstance(error, RayActorError)
        if not (is_lost or is_stopping) or self._is_cancelled or self._num_tries >= _MOST_TRIES:
            raise error
        self._num_tries += 1

    def _retry(self, error: Exception) -> None:
        self._check_retry(error)
        time.sleep(_PAUSE_S)
        self._current = self._send(self._last_id)

    async def _retry_async(self, error: Exception) -> None:
        self._check_retry(error)
        await asyncio.sleep(_PAUSE_S)
        self._current = self._send(self._last_id)


class Call(_Attempts):
    """A reply to await, or to wait for with `result`."""

    def result(self, *, timeout_s: float | None = None) -> Any:
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while True:
            try:
                return self._current.result(timeout_s=deadline and max(0, deadline - time.monotonic()))
            except (RayActorError, RequestError) as error:
                self._retry(error)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def _result(self) -> Any:
        while True:
            try:
                return await self._current
            except (RayActorError, RequestError) as error:
                await self._retry_async(error)


class Stream(_Attempts):
    """Chunks to read with `for` or `async for`."""

    def __iter__(self) -> "Stream":
        return self

    def __aiter__(self) -> "Stream":
        return self

    def __next__(self) -> Any:
        while True:
            try:
                return self._taken(*next(self._current))
            except (RayActorError, RequestError) as error:
                self._retry(error)

    async def __anext__(self) -> Any:
        while True:
            try:
                return self._taken(*await anext(self._current))
            except (RayActorError, RequestError) as error:
                await self._retry_async(error)

    def _taken(self, event_id: str | None, chunk: Any) -> Any:
        """Responses tells of a stopping replica in an event, which has no id."""
        if event_id is not None:
            self._last_id = event_id
            self._num_tries = 1
        elif shutting_down().message in chunk.model_dump_json():
            raise shutting_down()
        return chunk
