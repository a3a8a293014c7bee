"""Node 0 starts the ranks of every node, names the one that fails, and ends them all."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import msgspec

from chiasm.core.errors import FatalError
from chiasm.runtime.process import first_to_end
from chiasm.transport.addresses import address, listen
from chiasm_llm.messages import Beat, Failed, RankConfig, Ready, Report, ToFront
from chiasm_llm.nodes.local import LocalRanks
from chiasm_llm.nodes.protocol import (
    FromRank,
    Join,
    Peer,
    PeerLostError,
    Stop,
    Welcome,
    gloo_variables,
    name_node,
)
from chiasm_llm.nodes.rendezvous import NodeRendezvous
from chiasm_llm.nodes.tls import node_context
from chiasm_llm.nodes.watchdog import Watchdog

_CHECK_EVERY_S = 0.25
# After the first failure, the time in which its cause may still be reported.
_AWAIT_CAUSE_S = 0.4


class Leader:
    """Node 0's view of all ranks: its own processes, and its links to the other nodes."""

    _watchdog: Watchdog

    def __init__(self, config: RankConfig) -> None:
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Ready] = loop.create_future()
        # The name of a node that was told to stop. That node waits until the replica has drained.
        self.leaving: asyncio.Future[str] = loop.create_future()
        self.on_report: Callable[[Report], None] = lambda report: None
        self.local = LocalRanks(self._on_message)
        self._config = config
        self._peers: dict[int, Peer] = {}
        self._failures: list[Failed] = []
        self._failed = asyncio.Event()
        self._stalled = False

    async def start(self, own: Join) -> None:
        config = self._config
        if config.nodes.nnodes > 1:
            tls = node_context(config.common, server=True)
            self._peers = await NodeRendezvous(
                own, config.nodes, config.compute.stall_timeout, tls
            ).wait()
        self._watchdog = Watchdog(config.llm.tp, config.compute.stall_timeout, time.monotonic())
        if not self._peers:
            await self.local.start(config)
            return
        host = self._peers[1].own_host
        # A new port each time, so that no rank of an earlier group can come to this one's store.
        with listen(host, 0, "--dist-addr") as store:
            port = store.getsockname()[1]
            for peer in self._peers.values():
                peer.send(Welcome(config.compute, config.llm, port))
            config = msgspec.structs.replace(
                config, rendezvous=address(host, port), store_fd=store.fileno()
            )
            await self.local.start(config, gloo_variables(host))

    async def run(self) -> None:
        """Raises, naming the rank, when one fails, dies or hangs."""
        listeners = [self._listen(node, peer) for node, peer in self._peers.items()]
        await first_to_end(self.local.run(), self._watch(), self._raise_first_cause(), *listeners)

    async def end(self, reason: str) -> None:
        for peer in self._peers.values():
            peer.send(Stop(reason, self._stalled))
        await self.local.end()

    def _on_message(self, rank: int, message: ToFront) -> None:
        if isinstance(message, Report):
            self.on_report(message)
        elif isinstance(message, Beat):
            self._watchdog.record(rank, message, time.monotonic())
        elif isinstance(message, Ready):
            self._watchdog.loading = False
            self.ready.set_result(message)
        else:
            self._failures.append(message)
            self._failed.set()

    async def _listen(self, node: int, peer: Peer) -> None:
        each = self._config.llm.tp // self._config.nodes.nnodes
        name = f"{name_node(node, each)} at {peer.host}"
        try:
            while True:
                if isinstance(message := await peer.receive(), FromRank):
                    self._on_message(message.rank, message.message)
                else:
                    with contextlib.suppress(asyncio.InvalidStateError):
                        self.leaving.set_result(name)
        except PeerLostError as error:
            self._on_message(node * each, Failed(f"{name} was lost: {error}.", lost=True))
        await asyncio.Future()

    async def _raise_first_cause(self) -> None:
        """A rank that was lost is the cause; the others only report that they miss it."""
        await self._failed.wait()
        await asyncio.sleep(_AWAIT_CAUSE_S)
        raise FatalError(max(self._failures, key=lambda failure: failure.lost).message)

    async def _watch(self) -> None:
        in_a_row = 0
        # Twice: if this process was paused, the first check comes before it reads the heartbeats.
        while in_a_row < 2:
            await asyncio.sleep(_CHECK_EVERY_S)
            verdict = self._watchdog.verdict(time.monotonic())
            in_a_row = in_a_row + 1 if verdict else 0
        self._stalled = True
        await self.local.dump_stacks()
        raise FatalError(verdict)
