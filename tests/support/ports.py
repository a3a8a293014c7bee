"""Ports for test servers. One from the kernel could go to another test before it is bound."""

import contextlib
import itertools
import os
import socket

# Each test process has its own thousand, below those that the kernel hands out.
_FIRST = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 13)
_ports = itertools.cycle(range(_FIRST, _FIRST + 1000, 2))


def free_port():
    """The one after it is free too."""
    for port in itertools.islice(_ports, 500):
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port
    raise AssertionError("no port is free")
