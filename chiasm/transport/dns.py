"""Turns a host's name into its addresses."""

import asyncio
import socket


async def resolve(host: str, port: int) -> list[str]:
    """A name's IPv4 addresses or else its IPv6 ones, so that a dual-stack host counts once."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError(f"{host!r} is not a host name") from None
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    return [str(entry[4][0]) for entry in ipv4 or found]
