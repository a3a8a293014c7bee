"""The rank processes of this node."""

import asyncio
import contextlib
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from signal import SIGUSR1

import msgspec

from chiasm.runtime.process import describe_exit, spawn
from chiasm_llm.framing import Deframer, frame
from chiasm_llm.messages import Failed, RankConfig, ToFront, ToRank

# A process closes its link a moment before its status can be read.
_REAP_S = 0.2


class LocalRanks:
    """Starts this node's ranks, carries their messages, and ends them."""

    def __init__(self, on_message: Callable[[int, ToFront], None]) -> None:
        """`on_message` gets each rank's messages, and a `Failed` when the rank ends."""
        self._on_message = on_message
        self._processes: list[subprocess.Popen[bytes]] = []
        self._writers: list[asyncio.StreamWriter] = []
        self._listeners: list[asyncio.Task[None]] = []

    async def start(self, config: RankConfig, env: Mapping[str, str] | None = None) -> None:
        """`config` is every rank's, but for its number and its link."""
        for rank in config.nodes.own_ranks(config.llm.tp):
            ours, theirs = socket.socketpair()
            with theirs:
                own = msgspec.structs.replace(config, rank=rank, link_fd=theirs.fileno())
                shared = [config.arena_fd, config.store_fd] if rank == 0 else []
                descriptors = [own.link_fd, *(fd for fd in shared if fd is not None)]
                arguments = [msgspec.json.encode(own).decode()]
                process = spawn(
                    "chiasm_llm.rank", arguments, env=env, pass_fds=descriptors, own_group=False
                )
            self._processes.append(process)
            reader, writer = await asyncio.open_connection(sock=ours)
            self._writers.append(writer)
            self._listeners.append(asyncio.ensure_future(self._listen(rank, reader, process)))

    def send(self, message: ToRank) -> None:
        """To the node's first rank."""
        if not self._writers[0].is_closing():
            self._writers[0].write(frame(message))

    async def run(self) -> None:
        """Ends only by raising what `on_message` has raised."""
        await asyncio.gather(*self._listeners)
        await asyncio.Future()

    async def dump_stacks(self) -> None:
        for process in self._processes:
            process.send_signal(SIGUSR1)
            await asyncio.sleep(0.05)

    async def end(self) -> None:
        """Ranks keep nothing that needs saving, and a stuck one answers no other signal."""
        for listener in self._listeners:
            listener.cancel()
        for process in self._processes:
            process.kill()
        # Until they are gone, they hold their devices.
        deadline = time.monotonic() + 10
        while any(p.poll() is None for p in self._processes) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def _listen(
        self, rank: int, reader: asyncio.StreamReader, process: subprocess.Popen[bytes]
    ) -> None:
        deframer = Deframer(ToFront)
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                for message in deframer.feed(data):
                    self._on_message(rank, message)
        await asyncio.sleep(_REAP_S)
        if (status := process.poll()) is not None and status < 0:
            self._on_message(rank, Failed(f"Rank {rank} {describe_exit(status)}.", lost=True))
        else:
            self._on_message(rank, Failed(f"Rank {rank} closed its link."))
