"""Catching a server that reaches past loopback, writes to its home or leaves a process behind."""

import os
from pathlib import Path

from tests.support.on_ray import is_gone, users_environment

# Loaded by every Python process of a server. It blocks any reach past loopback, and writes it down.
_HOOK = """
import os, sys
def hook(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    inside = host in (None, "localhost", "::1", os.uname().nodename) or "127.0.0." in str(host)
    with open(os.path.join(os.path.dirname(__file__), "inside" if inside else "outside"), "a") as log:
        print(os.getpid(), host, file=log)
    if not inside:
        raise OSError("blocked by the test")
sys.addaudithook(hook)
"""


class Tripwire:
    def __init__(self, folder):
        self._folder = folder
        self._home = folder / "home"
        (folder / "sitecustomize.py").write_text(_HOOK)
        self._home.mkdir()
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        self.env = users_environment(
            PYTHONPATH=str(folder), HF_HUB_OFFLINE="1", HOME=str(self._home), XDG_CACHE_HOME=cache
        )

    def check(self):
        assert (self._folder / "inside").exists()
        assert not (self._folder / "outside").exists(), (self._folder / "outside").read_text()
        assert list(self._home.iterdir()) == []


def stop(server, send):
    family = server.family()
    assert len(family) > 8
    send()
    assert server.process.wait(60) == 0, server.output
    assert [process for process in family if not is_gone(process)] == []
