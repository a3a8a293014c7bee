"""Node 0 waits for the other nodes to join."""

import asyncio
import logging
import socket
import ssl

from chiasm.core.errors import FatalError
from chiasm.options import NodeOptions
from chiasm.transport.addresses import address, listen, split_address
from chiasm.transport.dns import resolve
from chiasm_llm.nodes.protocol import Join, Peer, PeerLostError, Refusal, name_node

log = logging.getLogger(__name__)

_RETRY_S = 0.5


class NodeRendezvous:
    """Accepts the other nodes' connections until all have joined.

    A node that does not match is refused, and the wait goes on: an upgrade may soon replace it.
    """

    def __init__(
        self,
        own: Join,
        options: NodeOptions,
        stall_timeout_s: float,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._own = own
        self._options = options
        self._stall_timeout_s = stall_timeout_s
        self._tls = tls
        self._peers: dict[int, Peer] = {}
        self._handshakes: set[asyncio.Task[None]] = set()
        self._joined = asyncio.Event()
        self._obstacles: list[str] = []

    async def wait(self) -> dict[int, Peer]:
        """Returns the peers by their node's number."""
        try:
            async with asyncio.timeout(self._options.join_timeout):
                server = await asyncio.start_server(
                    self._accept, sock=await self._listen(), ssl=self._tls
                )
                try:
                    while len(self._peers) < self._own.nnodes - 1:
                        self._joined.clear()
                        await self._joined.wait()
                finally:
                    server.close()
        except TimeoutError:
            missing = [n for n in range(1, self._own.nnodes) if n not in self._peers]
            raise FatalError(
                f"{', '.join(map(self._name, missing))} did not join at {self._options.dist_addr} "
                f"within {self._options.join_timeout:g} s (--join-timeout). "
                + " ".join(self._obstacles[-1:])
            ) from None
        finally:
            for handshake in self._handshakes:
                handshake.cancel()
        peers = dict(self._peers)
        await asyncio.gather(*self._handshakes, return_exceptions=True)
        return peers

    async def _listen(self) -> socket.socket:
        """A new pod's name takes a moment to resolve, or to stop meaning the last pod's address."""
        assert self._options.dist_addr is not None
        host, port = split_address(self._options.dist_addr, "--dist-addr")
        while True:
            try:
                ip, *_ = await resolve(host, port)
                listener = listen(ip, port, "--dist-addr")
            except OSError as error:
                self._note(f"--dist-addr's {host} does not resolve: {error}.")
            except FatalError as error:
                self._note(str(error))
            else:
                log.info("waiting at %s for the other nodes", address(ip, port))
                self._obstacles.clear()
                return listener
            await asyncio.sleep(_RETRY_S)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if writer.get_extra_info("peername") is None:  # it has already left
            writer.close()
            return
        handshake = asyncio.ensure_future(
            self._handshake(Peer(reader, writer, self._stall_timeout_s))
        )
        self._handshakes.add(handshake)
        handshake.add_done_callback(self._handshakes.discard)

    async def _handshake(self, peer: Peer) -> None:
        """Admits the peer and watches it, until it leaves or `wait` takes it over."""
        node = None
        try:
            if not isinstance(join := await peer.receive(), Join):
                return
            if reason := self._objection(join):
                self._note(f"Node {join.node_rank} at {peer.host} was refused: it {reason}.")
                peer.send(Refusal(reason))
                return
            node, self._peers[join.node_rank] = join.node_rank, peer
            log.info("%s has joined from %s", self._name(node), peer.host)
            self._joined.set()
            await peer.receive()  # it has nothing more to say before its welcome
            raise PeerLostError("it broke the protocol")
        except PeerLostError as error:
            if node is not None:
                log.warning("%s has left again: %s", self._name(node), error)
                del self._peers[node]
        finally:
            if peer not in self._peers.values():
                peer.close()

    def _objection(self, join: Join) -> str | None:
        own = self._own
        if join.version != own.version:
            return f"runs Chiasm {join.version}, and node 0 runs {own.version}"
        if (join.tp, join.nnodes) != (own.tp, own.nnodes):
            return (
                f"has --tp {join.tp} --nnodes {join.nnodes}, and node 0 has --tp {own.tp} "
                f"--nnodes {own.nnodes}"
            )
        if other := self._peers.get(join.node_rank):
            return f"has the same --node-rank as the node at {other.host}"
        if not 0 < join.node_rank < own.nnodes:
            return "has a --node-rank that is out of range"
        return own.identity.conflict(join.identity)

    def _name(self, node: int) -> str:
        return name_node(node, self._own.tp // self._own.nnodes)

    def _note(self, obstacle: str) -> None:
        if obstacle not in self._obstacles:
            log.warning("%s", obstacle)
            self._obstacles = [*self._obstacles[-15:], obstacle]
