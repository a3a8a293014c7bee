"""What node 0 and another node say to each other, and the connection that carries it."""

import asyncio
import ipaddress
import os
import socket
from collections import deque

import msgspec
import psutil
from msgspec import Struct

from chiasm.models.checkpoint import Identity
from chiasm.options import ComputeOptions, LlmOptions
from chiasm_llm.framing import Deframer, frame
from chiasm_llm.messages import Beat, Failed

_PING_EVERY_S = 0.25
_MAX_MESSAGE_BYTES = 1 << 20


class _Message(Struct, tag=True):
    pass


class Join(_Message):
    """A node's first message. It and `Refusal` must stay readable by every version."""

    version: str
    identity: Identity
    tp: int
    nnodes: int
    node_rank: int


class Refusal(_Message):
    """Node 0's answer to a node that does not match it."""

    reason: str


class Welcome(_Message):
    """Every node has joined. The ranks run with node 0's options, and connect to its store."""

    compute: ComputeOptions
    llm: LlmOptions
    store_port: int


class FromRank(_Message):
    """A rank's message, which its node relays to node 0."""

    rank: int
    message: Beat | Failed


class Leaving(_Message):
    """The node was told to stop, and stays until node 0 has finished its requests."""


class Stop(_Message):
    """Node 0 is ending the group."""

    reason: str
    dump_stacks: bool


class _Ping(_Message):
    pass


Message = Join | Refusal | Welcome | FromRank | Leaving | Stop


class PeerLostError(Exception):
    """The other node is gone. The text completes "node N was lost: ..."."""


class Peer:
    """A connection to another node. Both ends ping, to notice a host that just vanishes."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout_s: float
    ) -> None:
        self.own_host: str = writer.get_extra_info("sockname")[0]
        self.host: str = writer.get_extra_info("peername")[0]
        self._reader, self._writer = reader, writer
        self._timeout_s = timeout_s
        self._deframer = Deframer(Message | _Ping, _MAX_MESSAGE_BYTES)
        self._inbox: deque[Message] = deque()
        self._pinging = asyncio.ensure_future(self._ping())

    def send(self, message: Message | _Ping) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Message:
        while not self._inbox:
            try:
                async with asyncio.timeout(self._timeout_s):
                    if not (data := await self._reader.read(1 << 16)):
                        raise PeerLostError("its connection closed")
                self._inbox += [m for m in self._deframer.feed(data) if not isinstance(m, _Ping)]
            except TimeoutError:
                raise PeerLostError(
                    f"it has been silent for {self._timeout_s:g} s (--stall-timeout)"
                ) from None
            except OSError as error:
                raise PeerLostError(f"its connection failed ({error.strerror or error})") from None
            except msgspec.DecodeError:
                raise PeerLostError("it does not speak this version's protocol") from None
        return self._inbox.popleft()

    def close(self) -> None:
        self._pinging.cancel()
        self._writer.close()

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(_PING_EVERY_S)
            self.send(_Ping())


def name_node(node: int, ranks_each: int) -> str:
    first, last = node * ranks_each, (node + 1) * ranks_each - 1
    return f"Node {node} ({f'rank {first}' if first == last else f'ranks {first} to {last}'})"


def gloo_variables(own_host: str) -> dict[str, str]:
    """Makes gloo use the interface that joins the nodes. The host's name often means loopback."""
    host = ipaddress.ip_address(own_host.partition("%")[0])
    wanted = "127.0.0.1" if host.is_loopback else str(host)
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            is_ip = address.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and address.address.partition("%")[0] == wanted:
                return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", name)}
    return {}
