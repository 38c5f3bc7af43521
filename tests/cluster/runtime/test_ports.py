import socket

import pytest

from seriatim.cluster.runtime import ports
from seriatim.workers.errors import StartupError


def test_a_chosen_port_is_outside_the_range_that_the_system_hands_out():
    assert all(20000 <= ports.free_port() < 32768 for _ in range(50))


def test_a_taken_port_is_passed_over_or_refused_by_name(monkeypatch):
    free = ports.free_port()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        taken = listener.getsockname()[1]
        monkeypatch.setattr(ports, "UNCLAIMED", [taken, free])
        assert {ports.free_port() for _ in range(20)} == {free}
        with pytest.raises(StartupError, match=f"cannot listen on 127.0.0.1 port {taken}"):
            ports.free_port(port=taken)
