"""Ports to listen on."""

import secrets
import socket

from seriatim.workers.errors import StartupError

# Between the probe and the real listener, Ray opens dozens of sockets. They take ports from its workers'
# range, below this one, and from the system's ephemeral range, above it.
UNCLAIMED = range(20000, 32768)
_TRIES = 100


def free_port(host: str = "127.0.0.1", port: int = 0) -> int:
    """`port`, if it can be listened on. For 0, any such port that nothing is about to be handed."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in [port] if port else [secrets.choice(UNCLAIMED) for _ in range(_TRIES)]:
        try:
            socket.create_server((host, candidate), family=family).close()
        except (OSError, OverflowError) as error:
            cause = error
        else:
            return candidate
    raise StartupError(f"cannot listen on {host} port {port} ({cause}); see --host and --port")
