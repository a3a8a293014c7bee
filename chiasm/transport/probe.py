"""Health probes of services on this machine.

They block, and may run on a thread whose event loop is busy (a notebook's), so they use the
standard library's client rather than aiohttp.
"""

import contextlib
import http.client
import socket
import ssl


def responds(url: str, path: str, timeout_s: float) -> bool:
    """Whether a GET of `path` gets a 200. `url` is http(s)://HOST:PORT or unix:PATH."""
    scheme, _, where = url.partition(":")
    host = "localhost" if scheme == "unix" else where.removeprefix("//")
    connection = http.client.HTTPConnection(host, timeout=timeout_s)
    try:
        with contextlib.closing(connection):
            if scheme == "unix":
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(timeout_s)
                connection.sock.connect(where)
            else:
                connection.connect()
            if scheme == "https":
                # The certificate need not name the local address, so it is not verified.
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                connection.sock = context.wrap_socket(connection.sock)
            connection.request("GET", path)
            with connection.getresponse() as response:
                response.read()
                return response.status == 200
    except (OSError, http.client.HTTPException):
        return False
