"""TCP ports and the URLs that reach them."""

import socket
from pathlib import Path

from chiasm.errors import FatalError


def listen(host: str, port: int) -> socket.socket:
    """`host` may be unix:PATH."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        if host.startswith("unix:"):
            path = Path(host.removeprefix("unix:"))
            if path.is_socket():  # a killed gateway leaves its socket behind
                path.unlink()
            return socket.create_server(str(path), family=socket.AF_UNIX, backlog=2048)
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise FatalError(
            f"Cannot listen on {host}:{port}: {(error.strerror or str(error)).partition(' (')[0]}. "
            "Choose another --port or --host."
        ) from None


def free_port() -> int:
    with listen("127.0.0.1", 0) as probe:
        return int(probe.getsockname()[1])


def http_url(host: str, port: int) -> str:
    """How this machine reaches a server that listens on `host`."""
    if host.startswith("unix:"):
        return host
    return "http://" + address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
