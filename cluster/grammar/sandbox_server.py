"""The sandbox's own process. Its standard input is a socket, which brings it a socket for each child."""

import gc
import multiprocessing
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from seriatim.cluster.grammar.constraint import Refusal
from seriatim.cluster.grammar.sandbox import MEMORY_BYTES, WALL_TIME_FACTOR, Died, Exhausted


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the whole group.
    control = socket.socket(fileno=os.dup(0))
    with Connection(os.dup(0)) as setup:
        alphabet, seconds = setup.recv()
    from seriatim.cluster.grammar import jobs  # Only now, since the sender waits until that is read.
    from seriatim.workers.grammar.engines import Tables

    tables = Tables(alphabet)
    tables.build_all()
    gc.freeze()  # Or a child's collector would copy every page.
    children: dict[Any, tuple[BaseProcess, Connection]] = {}

    def serve(own: Connection) -> None:
        control.close()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for _, other in children.values():
            other.close()
        _confine()
        with suppress(EOFError, OSError):
            own.send(os.getpid())
            while True:
                job, arguments = own.recv()
                own.send(_run(getattr(jobs, job), (tables, *arguments), seconds))

    try:
        while True:
            for ready in wait([control, *children]):
                if ready is not control:
                    _bury(*children.pop(ready))
                elif descriptors := socket.recv_fds(control, 1, 1)[1]:
                    connection = Connection(descriptors[0])
                    child = multiprocessing.get_context("fork").Process(target=serve, args=(connection,))
                    child.start()
                    children[child.sentinel] = child, connection
                else:
                    return
    finally:
        for process, _ in children.values():
            process.kill()


def _bury(child: BaseProcess, connection: Connection) -> None:
    child.join()
    with suppress(OSError), connection:
        connection.send(Died(child.exitcode or 0))
    child.close()


def _confine() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The engines would log users' grammars.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # A lower limit stands already.
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_BYTES,) * 2)
    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGPROF, signal.SIGALRM))
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(10_000)


def _run(job: Any, arguments: tuple[Any, ...], seconds: float) -> Any:
    """Either timer kills the process, which no native code can put off."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, WALL_TIME_FACTOR * max(seconds, 5))
    try:
        return job(*arguments)
    except Refusal as refusal:
        return refusal
    except MemoryError:
        return Exhausted(f"needs over {MEMORY_BYTES >> 20} MiB")
    except RecursionError:
        return Refusal("is nested too deeply")
    except Exception as error:
        return Refusal(f"could not be read ({type(error).__name__}: {str(error)[:300]})")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    main()
    os._exit(0)  # Unloading torch would take a second.
