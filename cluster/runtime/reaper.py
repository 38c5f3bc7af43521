"""Ends every process of a private Ray once the process that started it is gone, however that ended.

It runs as a script, and reads session ids from its standard input until that closes.
"""

import contextlib
import os
import shutil
import sys

import psutil

_EXIT_WAIT_S = 3


def members_of(sessions: set[int]) -> set[psutil.Process]:
    """The processes of those sessions, and all their descendants."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if process not in found and os.getsid(process.pid) in sessions:
                found |= {process, *process.children(recursive=True)}
    return found


def end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=_EXIT_WAIT_S)


if __name__ == "__main__":
    end(members_of(set(map(int, sys.stdin))))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
