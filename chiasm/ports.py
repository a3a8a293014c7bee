"""TCP ports and the URLs that reach them."""

import socket

from chiasm.errors import FatalError


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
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
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
