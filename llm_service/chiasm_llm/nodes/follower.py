"""A node other than 0. It runs its share of the ranks for as long as node 0 wants them."""

import asyncio
import dataclasses
import logging

import msgspec

from chiasm.core.errors import FatalError
from chiasm.runtime.process import first_to_end
from chiasm.transport.addresses import address, split_address
from chiasm.transport.dns import resolve
from chiasm_llm.messages import Beat, Failed, RankConfig, ToFront
from chiasm_llm.nodes.local import LocalRanks
from chiasm_llm.nodes.protocol import (
    FromRank,
    Join,
    Leaving,
    Peer,
    PeerLostError,
    Refusal,
    Stop,
    Welcome,
    gloo_variables,
    name_node,
)
from chiasm_llm.nodes.tls import node_context

log = logging.getLogger(__name__)

_RETRY_S = 0.5
_CONNECT_S = 5.0
# Beyond --drain-timeout, for node 0 to say that it is done.
_STOP_S = 2.0


async def follow(config: RankConfig, join: Join) -> None:
    """Raises when the group ends, so that this node restarts too, unless it was told to stop."""
    peer, welcome = await _join(config, join)

    def relay(rank: int, message: ToFront) -> None:
        assert isinstance(message, Beat | Failed)
        peer.send(FromRank(rank, message))

    config = msgspec.structs.replace(
        config,
        rendezvous=address(peer.host, welcome.store_port),
        compute=dataclasses.replace(welcome.compute, device=config.compute.device),
        llm=welcome.llm,
    )
    ranks = LocalRanks(relay)
    try:
        await ranks.start(config, gloo_variables(peer.own_host))
        working = asyncio.ensure_future(first_to_end(ranks.run(), _await_stop(peer, ranks, join)))
        try:
            await asyncio.shield(working)
        except asyncio.CancelledError:
            peer.send(Leaving())
            await asyncio.wait([working], timeout=config.common.drain_timeout + _STOP_S)
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)
    finally:
        await ranks.end()
        peer.close()


async def _await_stop(peer: Peer, ranks: LocalRanks, join: Join) -> None:
    try:
        stop = await peer.receive()
    except PeerLostError as error:
        raise FatalError(f"{name_node(0, join.tp // join.nnodes)} was lost: {error}.") from None
    assert isinstance(stop, Stop)
    if stop.dump_stacks:
        await ranks.dump_stacks()
    raise FatalError(f"Node 0 has stopped the group. {stop.reason}")


async def _join(config: RankConfig, join: Join) -> tuple[Peer, Welcome]:
    """Keeps trying, since node 0 may be loading, restarting, or not yet upgraded."""
    nodes, obstacle = config.nodes, "Node 0 is still waiting for another node."
    log.info("joining node 0 at %s", nodes.dist_addr)
    seen = set()
    try:
        async with asyncio.timeout(nodes.join_timeout):
            while isinstance(result := await _try_to_join(config, join), str):
                if (obstacle := result) not in seen:
                    log.warning("%s Trying again.", obstacle)
                    seen.add(obstacle)
                await asyncio.sleep(_RETRY_S)
            return result
    except TimeoutError:
        raise FatalError(
            f"The group at {nodes.dist_addr} did not form within {nodes.join_timeout:g} s "
            f"(--join-timeout). The last obstacle: {obstacle}"
        ) from None


async def _try_to_join(config: RankConfig, join: Join) -> tuple[Peer, Welcome] | str:
    assert config.nodes.dist_addr is not None
    host, port = split_address(config.nodes.dist_addr, "--dist-addr")
    tls = node_context(config.common, server=False)
    try:
        async with asyncio.timeout(_CONNECT_S):
            streams = await asyncio.open_connection((await resolve(host, port))[0], port, ssl=tls)
    except OSError as error:
        return f"Node 0 cannot be reached: {str(error) or 'no answer'}."
    peer = Peer(*streams, config.compute.stall_timeout)
    peer.send(join)
    try:
        if isinstance(reply := await peer.receive(), Welcome):
            return peer, reply
        reason = reply.reason if isinstance(reply, Refusal) else "speaks another protocol"
        obstacle = f"Node 0 refuses this node, which {reason}."
    except PeerLostError as error:
        obstacle = f"Node 0 was lost: {error}. It also hangs up if the nodes' --mtls-ca differ."
    peer.close()
    return obstacle
