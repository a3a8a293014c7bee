"""Ports for test servers. One from the kernel could go to another test before it is bound."""

import contextlib
import functools
import itertools
import socket

# Bound for as long as this process lives, which tells other test processes to look further.
_claim = socket.socket()


@functools.cache
def _own_ports():
    """A range for this process alone, below those that the kernel hands out."""
    for first in range(10_500, 23_000, 500):  # browsers refuse port 10080
        with contextlib.suppress(OSError):
            _claim.bind(("127.0.0.1", first))
            return itertools.cycle(range(first + 2, first + 500, 2))
    raise AssertionError("other test processes hold every range of ports")


def free_port():
    """The one after it is free too."""
    for port in itertools.islice(_own_ports(), 250):
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port
    raise AssertionError("no port is free")
