"""Running jobs in processes that have limits of time and memory, and can die alone."""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from seriatim.cluster.grammar.constraint import Refusal
from seriatim.workers.protocol.grammar import Alphabet

MEMORY_BYTES = 1 << 30
# The time limit counts processor time, so load does not decide it. A starved job ends at this multiple.
WALL_TIME_FACTOR = 24
_SERVER = "seriatim.cluster.grammar.sandbox_server"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


class SandboxLost(Exception):
    """A job did not finish, through no fault of its own."""


class Exhausted(Refusal):
    """The process ran out of memory, or crashed as if it had."""


@dataclass(frozen=True)
class Died:
    """How a sandbox process ended before it answered."""

    exit_code: int


class Process:
    """One child of the sandbox, which runs one job."""

    def __init__(self, connection: Connection, seconds: float) -> None:
        self._connection = connection
        self._seconds = seconds
        self.close = connection.close
        self._pid = 0

    def start(self, job: str, *arguments: Any) -> None:
        """Call a function of `jobs`."""
        self._pid = self._pid or self.result()
        with suppress(OSError):  # `result` will say why.
            self._connection.send((job, arguments))

    def demote_after(self, seconds: float) -> None:
        """Give a long job only idle cores. At a mere low priority, it would halve a CPU model's speed."""
        if not self._connection.poll(seconds):
            with suppress(OSError):
                os.sched_setscheduler(self._pid, os.SCHED_IDLE, os.sched_param(0))

    def result(self) -> Any:
        """Once this has raised, the process is of no more use."""
        try:
            result = self._connection.recv()
        except (OSError, EOFError):
            raise SandboxLost("its process was lost") from None
        if isinstance(result, Died):
            raise self._explain(-result.exit_code)
        if isinstance(result, Refusal):
            raise result
        return result

    def _explain(self, number: int) -> Exception:
        if number == signal.SIGPROF:
            return Refusal(f"takes over {self._seconds:g} s of processor time (see --grammar-timeout-s)")
        if number in (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE):
            return Exhausted(f"crashed the grammar engine, or needs over {MEMORY_BYTES >> 20} MiB")
        return SandboxLost("the machine is too busy" if number == signal.SIGALRM else "its process was ended")


class Sandbox:
    """A source of short-lived processes for grammar jobs.

    Its server loads the engines once, which takes seconds, and forks a process for each `open`.
    """

    def __init__(self, alphabet: Alphabet, seconds: float) -> None:
        self._alphabet = alphabet
        self._seconds = seconds
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def open(self) -> Process:
        ours, theirs = socket.socketpair()
        with self._lock, theirs, ours:
            try:
                if self._server is None or self._server[0].poll() is not None:
                    self._server = self._start()
                socket.send_fds(self._server[1], [b"."], [theirs.fileno()])
            except OSError as error:
                raise SandboxLost(f"its process could not be started ({error})") from None
            return Process(Connection(ours.detach()), self._seconds)

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        weakref.finalize(self, ours.close)  # The server ends when this closes, however we end.
        with theirs:
            command = [sys.executable, "-P", "-m", _SERVER]
            paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            server = subprocess.Popen(command, stdin=theirs.fileno(), env=os.environ | _ONE_THREAD | paths)
        with Connection(os.dup(ours.fileno())) as setup:
            setup.send((self._alphabet, self._seconds))
        return server, ours
