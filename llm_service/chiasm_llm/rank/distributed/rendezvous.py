"""Joins a rank to the others, on this host or across several."""

import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from chiasm.transport.addresses import split_address
from chiasm_llm.messages import Failed, RankConfig
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.link import Link

# The nodes have found each other by now, so this covers importing torch and connecting.
_CONNECT_S = 300.0


def meet(config: RankConfig, devices: list[str], device: torch.device, link: Link) -> Group:
    """A firewall between hosts makes gloo and NCCL wait for ever, so their first use is timed."""
    nodes = config.nodes
    if nodes.nnodes == 1:
        return Group(config.rank, devices, config.rendezvous)
    timeout_s = min(_CONNECT_S, nodes.join_timeout)
    failure = Failed(
        f"Rank {config.rank} did not reach the other ranks within {timeout_s:g} s. The nodes need "
        "every TCP port open to each other; GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose "
        "the interface."
    )
    alarm = threading.Timer(timeout_s, link.send, [failure])
    alarm.start()
    store = dist.TCPStore(  # type: ignore[attr-defined]
        *split_address(config.rendezvous, "The rendezvous"),
        world_size=config.llm.tp,
        is_master=config.rank == 0,
        timeout=timedelta(seconds=2 * _CONNECT_S),
        master_listen_fd=config.store_fd,
    )
    group = Group(config.rank, devices, store, nodes.nnodes)
    group.least(int(group.sum(torch.ones(1, device=device))))
    alarm.cancel()
    return group
