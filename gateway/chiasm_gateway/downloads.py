"""Downloads for clients, without letting them reach into the server's own network."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from chiasm import __version__
from chiasm.core.errors import FatalError

MAX_REDIRECTS = 5
_CONNECT_TIMEOUT_S = 10.0
_GLOBAL_IPV6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Python calls these global: protocol assignments (before 3.11.10), and Azure's host agent.
_ALSO_PRIVATE = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))

Address = IPv4Address | IPv6Address


class Refusal(Exception):
    """Why an image cannot be had, as the rest of a sentence about it."""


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
    """`allowed` has the host names, addresses and networks that may be private."""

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
        # A bare transport has no proxy, cookies or redirects. It must keep no connection either:
        # it would know them by address, and reuse one whose certificate is for another name.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(limits=limits)

    def permits(self, host: str, address: Address) -> bool:
        listed = host in self._names or any(address in network for network in self._networks)
        return listed or is_public(address)

    async def get(self, url: str, count: Callable[[int], None]) -> bytes:
        """Tells `count` the size of each part that arrives, so that it can raise."""
        try:
            target = httpx.URL(url)
            for _ in range(1 + MAX_REDIRECTS):
                async with contextlib.aclosing(await self._open(target)) as response:
                    if not response.has_redirect_location:
                        return await _read(response, count)
                    target = target.join(response.headers["location"])
        except (httpx.InvalidURL, ValueError):
            raise Refusal("its URL, or one that it redirects to, is malformed.") from None
        except (httpx.TransportError, OSError) as error:
            reason = str(error)[:200] or type(error).__name__
            raise Refusal(f"its download failed: {reason.rstrip('.')}.") from None
        raise Refusal(f"its URL redirects more than {MAX_REDIRECTS} times.")

    async def _open(self, url: httpx.URL) -> httpx.Response:
        """Connects to the very address that it has checked, since a name may change its answer."""
        host = url.raw_host.decode()
        if url.scheme not in ("http", "https") or not host or not 0 <= (url.port or 0) < 1 << 16:
            raise httpx.InvalidURL("")
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
        if not all(self.permits(host, ip_address(address)) for address in addresses):
            raise Refusal(
                f"its host {host:.100} has a private address, and is not in --allowed-image-hosts."
            )
        for address in addresses[:-1]:
            with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await self._send(url, address)
        return await self._send(url, addresses[-1])

    async def _send(self, url: httpx.URL, address: str) -> httpx.Response:
        headers = {
            "host": url.netloc.decode(),
            "user-agent": f"chiasm/{__version__}",
            "accept": "image/*, */*;q=0.1",
            "accept-encoding": "identity",
        }
        extensions = {
            "sni_hostname": url.raw_host.decode(),
            "timeout": {"connect": _CONNECT_TIMEOUT_S},
        }
        request = httpx.Request(
            "GET", url.copy_with(host=address), headers=headers, extensions=extensions
        )
        if url.userinfo:
            request = next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
        return await self._transport.handle_async_request(request)


async def _read(response: httpx.Response, count: Callable[[int], None]) -> bytes:
    if response.status_code != 200:
        raise Refusal(f"its URL answered HTTP {response.status_code}.")
    parts = []
    async for part in response.aiter_raw():  # never decompressed, so its size is what we count
        count(len(part))
        parts.append(part)
    return b"".join(parts)
