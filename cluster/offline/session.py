"""Runs the server's endpoints on a thread of their own, for a caller that blocks.

So it makes no difference whether the caller's thread has an event loop, as a notebook's does.
"""

import asyncio
import atexit
import threading
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from seriatim.cluster.protocol.errors import RequestError

_Key = TypeVar("_Key")
# It takes the name of one of the handle's methods and a body, and gives the reply as plain values.
Call = Callable[[str, Any], Coroutine[Any, Any, Any]]
# It is entered and left on the loop's thread, while the loop stands still.
Backend = Callable[[asyncio.AbstractEventLoop], AbstractContextManager[Call]]


class Session:
    """A backend that has started, and the thread on which it lives. Any thread may use it.

    `window` is how many requests one caller keeps open at once.
    """

    def __init__(self, backend: Backend, window: int) -> None:
        self.window = window
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._call: Call | None = None
        started = Future[None]()
        self._thread = threading.Thread(
            target=self._run, args=(backend, started), name="seriatim", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except KeyboardInterrupt:
            self._stop()
            raise
        atexit.register(self.close)  # Only now, so that it runs before Ray's own.

    def answers(self, requests: Iterable[tuple[_Key, str, Any]]) -> Generator[tuple[_Key, Any], None, None]:
        """Each request's key with its reply or its RequestError, in the order in which they end.

        A request is a key, a method and a body, and is taken only when there is room for it. Closing the
        generator frees those that are open.
        """
        running: dict[Future[Any], _Key] = {}
        ended = SimpleQueue[Future[Any]]()

        def take() -> tuple[_Key, Any]:
            future = ended.get()
            error = future.exception()
            return running.pop(future), error if isinstance(error, RequestError) else future.result()

        try:
            for key, method, body in requests:
                if (call := self._call) is None:
                    raise RuntimeError("the model has been closed")
                running[future := asyncio.run_coroutine_threadsafe(call(method, body), self._loop)] = key
                future.add_done_callback(ended.put)
                while len(running) >= self.window or not ended.empty():
                    yield take()
            while running:
                yield take()
        finally:
            for future in running:
                future.cancel()

    def call(self, method: str, body: Any) -> Any:
        """One request's reply. It raises its RequestError."""
        ((_, reply),) = self.answers([(None, method, body)])
        if isinstance(reply, RequestError):
            raise reply
        return reply

    def close(self) -> None:
        atexit.unregister(self.close)
        self._stop()
        if threading.current_thread() is not self._thread:  # The collector may call this from any.
            self._thread.join()

    def _stop(self) -> None:
        self._call = None
        with suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._stopping.set)

    def _run(self, backend: Backend, started: Future[None]) -> None:
        loop = self._loop
        try:
            with backend(loop) as self._call:
                started.set_result(None)
                loop.run_until_complete(self._stopping.wait())
                loop.run_until_complete(_cancel_other_tasks())
        except BaseException as error:
            if started.done():
                raise
            loop.run_until_complete(_cancel_other_tasks())
            started.set_exception(error)
        finally:
            self._call = None
            loop.close()


async def _cancel_other_tasks() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
