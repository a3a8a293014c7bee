"""The collectives between ranks. With one rank, each does nothing."""

import logging
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)

# An idle rank waits in a collective. It is the front's watchdog that notices a hang.
_FOREVER = timedelta(days=3650)


class Group:
    """The tensor-parallel ranks of one replica."""

    def __init__(
        self,
        rank: int,
        devices: list[str],
        rendezvous: Any,
        nodes: int = 1,
        *,
        invariant: bool = False,
    ) -> None:
        """`devices` are those of this node's ranks. `rendezvous` is a file's URL, or a store."""
        self._invariant = invariant
        self.rank = rank
        self.size = nodes * len(devices)
        if self.size == 1:
            return
        device = torch.device(devices[rank % len(devices)])
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if device.type == "cuda" and len(set(devices)) < len(devices):
            log.warning("ranks share a GPU: answers are right, but far slower than with --tp 1")
            # NCCL refuses two ranks on one device unless they seem to be on different hosts.
            interface = os.environ["GLOO_SOCKET_IFNAME"]
            os.environ.update(
                NCCL_HOSTID=f"chiasm-{rank}", NCCL_SOCKET_IFNAME=interface, NCCL_IB_DISABLE="1"
            )
        backend = "nccl" if device.type == "cuda" else "gloo"
        url, store = (rendezvous, None) if isinstance(rendezvous, str) else (None, rendezvous)
        dist.init_process_group(backend, url, _FOREVER, self.size, rank, store)
        # Plans are host data, and must not queue behind the device's work.
        self._host: Any = dist.new_group(backend="gloo", timeout=_FOREVER)

    def sum(self, tensor: Tensor) -> Tensor:
        """An all-reduce, in place."""
        if self._invariant and self.size > 2:
            # An all-reduce orders its terms by their place in the tensor. Two have only one sum.
            terms = [torch.empty_like(tensor) for _ in range(self.size)]
            dist.all_gather(terms, tensor)
            tensor.copy_(sum(terms[1:], terms[0].float()))
        elif self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def join_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        """Puts each rank's [rows, its width] side by side."""
        if self.size == 1:
            return part
        padded = F.pad(part, (0, max(widths) - part.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded)
        return torch.cat([p[:, :width] for p, width in zip(parts, widths, strict=True)], 1)

    def copy_from_first(self, tensor: Tensor) -> None:
        """Overwrites the tensor with that of rank 0."""
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def least(self, value: int) -> int:
        """The least of the ranks' values. It also serves as a barrier."""
        tensor = torch.tensor(value)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN, self._host)
        return int(tensor)

    def merge(self, own: dict[str, str]) -> dict[str, str]:
        """The entries of every rank's dictionary."""
        every = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(every, own, self._host)
        return {key: value for entries in every for key, value in entries.items()}

    def send_plan(self, plan: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(torch.tensor(len(plan)), 0, self._host)
            dist.broadcast(plan, 0, self._host)

    def receive_plan(self) -> Tensor:
        size = torch.tensor(0)
        dist.broadcast(size, 0, self._host)
        plan = torch.empty(int(size), dtype=torch.int32)
        dist.broadcast(plan, 0, self._host)
        return plan
