"""A real server, for the length of a benchmark."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def server(model: str, flags: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "seriatim.cluster.cli", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next(
                filter(None, (re.search(r"ready at (\S+)\. ", line) for line in process.stdout or ())), None
            )
            if ready is None:
                sys.exit("the server did not start")
            yield ready[1], psutil.Process(process.pid)
        finally:
            process.terminate()
            process.communicate()
