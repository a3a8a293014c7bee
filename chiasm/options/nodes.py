"""What an LLM replica takes whose ranks are on several hosts."""

from dataclasses import dataclass
from typing import Annotated

from chiasm.core.errors import FatalError
from chiasm.options.declaring import option, positive
from chiasm.transport.addresses import split_address


@dataclass(frozen=True)
class NodeOptions:
    nnodes: Annotated[int, option("Nodes", "Hosts that share the --tp ranks equally.", min=1)] = 1
    node_rank: Annotated[
        int, option("Nodes", "This host's number. Node 0 takes the requests.", min=0)
    ] = 0
    dist_addr: Annotated[
        str | None, option("Nodes", "Node 0's HOST:PORT, at which the others join it.")
    ] = None
    join_timeout: Annotated[
        float, option("Nodes", "Seconds to wait for the other nodes.", callback=positive)
    ] = 1800.0

    def own_ranks(self, tp: int) -> range:
        """Raises if the options do not describe a group."""
        if self.node_rank >= self.nnodes:
            raise FatalError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}.")
        if tp % self.nnodes:
            raise FatalError(
                f"--tp {tp} counts the ranks of all nodes, and must be a multiple of "
                f"--nnodes {self.nnodes}."
            )
        if (self.nnodes > 1) != bool(self.dist_addr):
            raise FatalError("--dist-addr and an --nnodes above 1 go together.")
        if self.dist_addr:
            split_address(self.dist_addr, "--dist-addr")
        count = tp // self.nnodes
        return range(self.node_rank * count, (self.node_rank + 1) * count)
