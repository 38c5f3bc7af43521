"""Processes that can be frozen or killed, on one event loop with a fake clock, and calls between them."""

import asyncio
import contextvars
import heapq

from ray.exceptions import RayActorError

from tests.simulator.model import Violation

_process = contextvars.ContextVar("process", default=None)


class Lost(RayActorError):
    def __init__(self, text):
        super().__init__(error_msg=text)


class Loop(asyncio.BaseEventLoop):
    """Time jumps to the next timer. A stopped process's callbacks are set aside."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.errors = []
        self.is_over = False
        self.set_exception_handler(lambda _, context: self.errors.append(context))

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *arguments):
        (result := self.create_future()).set_result(function(*arguments))
        return result

    def _run_once(self):
        ready = self._ready
        timers = self._scheduled
        if not ready:
            if not timers:
                raise Violation("nothing is left that could ever happen")
            timer = heapq.heappop(timers)
            timer._scheduled = False
            if not timer._cancelled:
                self.now = max(self.now, timer._when)
                ready.append(timer)
        while ready:
            handle = ready.popleft()
            if handle._cancelled:
                continue
            if (process := handle._context.get(_process)) and process.is_stopped and not self.is_over:
                process.set_aside.append(handle)
            else:
                handle._run()


class Process:
    def __init__(self, network, name):
        self.network = network
        self.name = name
        self.loop = network.loop
        self.is_stopped = self.is_dead = self._is_for_good = False
        self.set_aside = []
        self.calls = {}
        self.context = contextvars.Context()
        self.context.run(_process.set, self)
        network.processes.append(self)

    def run(self, function, *arguments):
        return self.context.copy().run(function, *arguments)

    def start(self, work):
        return self.loop.create_task(work, context=self.context.copy())

    def freeze(self, for_good=False):
        self.is_stopped = True
        self._is_for_good = for_good or self._is_for_good

    def thaw(self):
        if not self._is_for_good or self.loop.is_over:
            self.is_stopped = False
            self.loop._ready.extend(self.set_aside)
            self.set_aside = []

    def kill(self):
        self.is_stopped = self.is_dead = self._is_for_good = True
        for call in list(self.calls):
            call.answer(error=Lost(f"{self.name} died"))


class Call:
    """As with Ray, only `cancel` reaches the other side. A caller that merely stops waiting does not."""

    def __init__(self, network):
        self._network = network
        self._future = network.loop.create_future()
        self._target = self._task = None
        self._is_cancelled = False

    def __await__(self):
        return self._future.__await__()

    def close(self):
        """As a coroutine that will not be awaited after all."""

    def send(self, target, handler, *arguments, **options):
        self._network.later(self._arrive, target, handler, arguments, options)
        return self

    def _arrive(self, target, handler, arguments, options):
        if target.is_dead:
            self.answer(error=Lost(f"{target.name} is dead"))
        elif not self._is_cancelled:
            self._target = target
            self._task = target.start(handler(*arguments, **options))
            self._task.add_done_callback(self._finish, context=target.context)
            target.calls[self] = None

    def _finish(self, task):
        if task.cancelled():
            self.answer(error=Lost("the call was cancelled"))
        elif (error := task.exception()) and not isinstance(error, Lost):
            self._network.loop.errors.append({"exception": error})
        else:
            self.answer(None if error else task.result(), error)

    def answer(self, result=None, error=None):
        if self._target:
            self._target.calls.pop(self, None)
        self._network.later(self._settle, result, error)

    def _settle(self, result, error):
        if not self._future.done():
            self._future.set_exception(error) if error else self._future.set_result(result)
            self._future.exception()  # Like Ray's, it may be left unread.

    def cancel(self):
        if self._network.draw.random() >= self._network.lost_cancels:  # Serve's cancel is best effort.
            self._network.later(self._stop)

    def _stop(self):
        self._is_cancelled = True
        if self._task:
            self._task.cancel()


class Network:
    """Each message has a delay of its own, so any two may swap places."""

    def __init__(self, loop, draw):
        self.loop = loop
        self.draw = draw
        self.processes = []
        self.usual_s = draw.choice([0.001, 0.02])
        self.slow_share = draw.choice([0, 0.05, 0.2])
        self.lost_cancels = draw.choice([0, 0, 0.5])
        self._nobody = contextvars.Context()

    def later(self, function, *arguments):
        longest_s = 0.12 if self.draw.random() < self.slow_share else self.usual_s
        self.after(self.draw.random() * longest_s, function, *arguments)

    def after(self, seconds, function, *arguments):
        if not self.loop.is_over:
            self.loop.call_at(self.loop.now + seconds, function, *arguments, context=self._nobody)
