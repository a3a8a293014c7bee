"""Downloads files for clients, without letting them reach into the server's own network."""

import asyncio
import socket
import zlib
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
from yarl import URL

from chiasm import __version__
from chiasm.core.errors import FatalError

MAX_REDIRECTS = 5
_CONNECT_TIMEOUT_S = 10.0
_PART_BYTES = 1 << 20
_GLOBAL_IPV6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# `is_global` accepts these, though they are internal: IETF protocol assignments (before
# Python 3.11.10), and Azure's host agent.
_ALSO_PRIVATE = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))

Address = IPv4Address | IPv6Address


class Refusal(Exception):
    """Why a file cannot be had. Its text follows the file's name in the error."""


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        # These carry an IPv4 address, which is where the packets end up.
        if address.ipv4_mapped or address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address.sixtofour or address.teredo or address not in _GLOBAL_IPV6:
            return False
    special = address.is_multicast or any(address in network for network in _ALSO_PRIVATE)
    return address.is_global and not special


class Downloader:
    """An HTTP client for untrusted URLs. `allowed` has the hosts that may be private."""

    def __init__(self, allowed: list[str]) -> None:
        self._names, self._networks = set(), []
        for entry in allowed:
            try:
                self._networks.append(ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                if set(entry) & set("/:*"):
                    raise FatalError(
                        f"{entry} (--allowed-image-hosts) is not a host name, an address or a CIDR "
                        "network. Give it without a scheme or a port."
                    ) from None
                self._names.add(entry.lower())

    def permits(self, host: str, address: Address) -> bool:
        listed = host in self._names or any(address in network for network in self._networks)
        return listed or is_public(address)

    async def get(self, url: str, count: Callable[[int], None]) -> bytes:
        """Tells `count` the inflated size of each part that arrives, so that it can raise."""
        try:
            target = URL(url)
            # No connection is reused: it is known by its address, and its certificate was checked
            # for one name. No proxy is read from the environment, and no cookie is kept.
            async with aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(force_close=True),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
                auto_decompress=False,
            ) as session:
                for _ in range(1 + MAX_REDIRECTS):
                    async with await self._open(session, target) as response:
                        location = response.headers.get("location")
                        if response.status not in (301, 302, 303, 307, 308) or not location:
                            return await _read(response, count)
                        target = target.join(URL(location))
        except (aiohttp.ClientSSLError, zlib.error) as error:  # the first may be a ValueError too
            raise _failed(error) from None
        except ValueError:
            raise Refusal("its URL, or one that it redirects to, is malformed.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _failed(error) from None
        raise Refusal(f"its URL redirects more than {MAX_REDIRECTS} times.")

    async def _open(self, session: aiohttp.ClientSession, url: URL) -> aiohttp.ClientResponse:
        """Connects to the very address that it has checked, since DNS may change its answer."""
        host = url.raw_host
        if url.scheme not in ("http", "https") or not host:
            raise ValueError
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
        if not all(self.permits(host, ip_address(address)) for address in addresses):
            raise Refusal(
                f"its host {host:.100} has a private address, and is not in --allowed-image-hosts."
            )
        headers = {
            "host": url.host_port_subcomponent or host,
            "user-agent": f"chiasm/{__version__}",
            "accept": "image/*, */*;q=0.1",
            "accept-encoding": "identity",
        }

        async def send(address: str) -> aiohttp.ClientResponse:
            return await session.get(
                url.with_host(address),
                headers=headers,
                allow_redirects=False,
                server_hostname=host if url.scheme == "https" else None,
            )

        for address in addresses[:-1]:
            try:
                return await send(address)
            except aiohttp.ClientSSLError:
                raise
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                continue
        return await send(addresses[-1])


async def _read(response: aiohttp.ClientResponse, count: Callable[[int], None]) -> bytes:
    """Object stores send a file that was stored compressed as it is, whatever we accept."""
    if response.status != 200:
        raise Refusal(f"its URL answered HTTP {response.status}.")
    encodings = response.headers.get("content-encoding", "").lower().replace(" ", "").split(",")
    inflater = None
    if {"gzip", "x-gzip", "deflate"} & set(encodings):
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with a gzip or a zlib header
    elif unread := {"br", "zstd", "compress"} & set(encodings):
        raise Refusal(f"its URL sends it with the Content-Encoding {min(unread)}; gzip would do.")
    parts = []
    async for data in response.content.iter_any():
        while data and not (inflater and inflater.eof):
            # A few bytes may inflate to gigabytes, so each step is bounded and counted.
            part = inflater.decompress(data, _PART_BYTES) if inflater else data
            data = inflater.unconsumed_tail if inflater else b""
            count(len(part))
            parts.append(part)
            if data:
                await asyncio.sleep(0)
    if inflater:
        count(len(rest := inflater.flush()))
        parts.append(rest)
    return b"".join(parts)


def _failed(error: Exception) -> Refusal:
    reason = str(error)[:300] or type(error).__name__
    return Refusal(f"its download failed: {reason.rstrip('.')}.")
