"""Work that must outlive the request that set it off."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


class Background:
    """Starts tasks and remote calls that belong to no request.

    Make one outside any request.

    When Ray cancels a request, it also cancels every remote call made in that request's context. A plan or a
    clean-up is not the request's own, so it runs in the context in which this object was made.
    """

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[Any]] = set()  # The event loop holds tasks only weakly.

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return self._context.copy().run(function, *arguments)

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
