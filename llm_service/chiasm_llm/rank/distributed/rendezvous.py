"""Joins a rank to the others, on this host or across several, and checks that they can talk."""

import contextlib
import threading
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from chiasm.core.errors import FatalError
from chiasm.transport.addresses import split_address
from chiasm_llm.messages import Failed, RankConfig
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.link import Link

# The nodes have found each other by now, so this covers importing torch and connecting.
_CONNECT_S = 300.0
# NCCL sets up its channels in the first collective, which on many GPUs outlasts any step.
_NCCL_STALL_TIMEOUTS = 4
# Large enough to take the same path between GPUs as a prefill's activations.
_CHECKED_VALUES = 1 << 20
_P2P_REMEDY = (
    "Between GPUs, the usual cause is faulty peer-to-peer access (PCIe ACS or the IOMMU): try "
    "NCCL_P2P_DISABLE=1, and NCCL_DEBUG=INFO for details."
)
_NETWORK_REMEDY = (
    "The nodes need every TCP port open to each other; GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME "
    "choose the interface."
)


def join_group(config: RankConfig, devices: list[str], device: torch.device, link: Link) -> Group:
    """A firewall or a faulty PCIe path makes a collective wait for ever, so each stage is timed."""
    nodes, rank = config.nodes, config.rank
    if config.llm.tp == 1:
        return Group(rank, devices, config.rendezvous)
    remedy = f"{_NETWORK_REMEDY} {_P2P_REMEDY}" if nodes.nnodes > 1 else _P2P_REMEDY
    timeout_s = min(_CONNECT_S, nodes.join_timeout)
    message = f"Rank {rank} did not reach the other ranks within {timeout_s:g} s. {remedy}"
    with _failing_after(timeout_s, message, link):
        rendezvous = _store(config) if nodes.nnodes > 1 else config.rendezvous
        group = Group(
            rank, devices, rendezvous, nodes.nnodes, invariant=config.compute.batch_invariant
        )

    timeout_s = config.compute.stall_timeout * (
        _NCCL_STALL_TIMEOUTS if device.type == "cuda" else 1
    )
    first = f"The first all-reduce between the {group.size} ranks"
    message = f"{first} did not finish within {timeout_s:g} s (--stall-timeout). {remedy}"
    with _failing_after(timeout_s, message, link):
        try:
            right = _sum_is_right(group, device)
        except dist.DistError as error:
            cause = str(error).strip().partition("\n")[0]
            raise FatalError(f"{first} failed on rank {rank}: {cause}. {remedy}") from None
        if not right:
            raise FatalError(f"{first} gave rank {rank} a wrong sum. {_P2P_REMEDY}")
        group.least(0)
    return group


def _store(config: RankConfig) -> object:
    return dist.TCPStore(  # type: ignore[attr-defined]
        *split_address(config.rendezvous, "The rendezvous"),
        world_size=config.llm.tp,
        is_master=config.rank == 0,
        timeout=timedelta(seconds=2 * _CONNECT_S),
        master_listen_fd=config.store_fd,
    )


def _sum_is_right(group: Group, device: torch.device) -> bool:
    """The values differ by rank and by place, and their sums are exact in float32."""
    pattern = (torch.arange(_CHECKED_VALUES, device=device) % 251 + 1).float()
    total = group.sum(pattern * (group.rank + 1))
    return torch.equal(total, pattern * sum(range(group.size + 1)))


@contextlib.contextmanager
def _failing_after(timeout_s: float, message: str, link: Link) -> Iterator[None]:
    """A stuck collective cannot be interrupted, so the front is told, and it ends the ranks."""
    alarm = threading.Timer(timeout_s, link.send, [Failed(message)])
    alarm.start()
    try:
        yield
    finally:
        alarm.cancel()
