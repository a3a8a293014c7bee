"""TCP ports and the URLs that reach them."""

import socket
from pathlib import Path

from chiasm.core.errors import FatalError


def listen(host: str, port: int, option: str = "--port or --host") -> socket.socket:
    """A listening socket. `host` may be unix:PATH; `option` is the flag that an error names."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        if host.startswith("unix:"):
            path = Path(host.removeprefix("unix:"))
            if path.is_socket():  # a killed service leaves its socket behind
                path.unlink()
            return socket.create_server(str(path), family=socket.AF_UNIX, backlog=2048)
        both = host == "::" and socket.has_dualstack_ipv6()  # gRPC reads "::" the same way
        return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=both)
    except OSError as error:
        raise FatalError(
            f"Cannot listen on {host}:{port}: {(error.strerror or str(error)).partition(' (')[0]}. "
            f"Choose another {option}."
        ) from None


def listen_at(where: str, option: str) -> socket.socket:
    """`where` is HOST:PORT or unix:PATH."""
    host, port = (where, 0) if where.startswith("unix:") else split_address(where, option)
    return listen(host, port, option)


def split_address(where: str, what: str) -> tuple[str, int]:
    host, _, port = where.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise FatalError(f"{what} {where!r} is not HOST:PORT.")
    return host.strip("[]"), int(port)


def free_port() -> int:
    with listen("127.0.0.1", 0) as probe:
        return int(probe.getsockname()[1])


def http_url(host: str, port: int) -> str:
    """The URL by which this machine reaches a server that listens on `host`."""
    if host.startswith("unix:"):
        return host
    return "http://" + address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
