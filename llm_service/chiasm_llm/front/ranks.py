"""Starts the rank processes, listens to them, and ends them."""

import asyncio
import contextlib
import socket
import subprocess
import time
from collections.abc import Callable
from signal import SIGUSR1

import msgspec

from chiasm.errors import FatalError
from chiasm.process import describe_exit, first_to_end, spawn
from chiasm_llm.framing import Deframer, frame
from chiasm_llm.front.watchdog import Watchdog
from chiasm_llm.messages import Beat, Failed, RankConfig, Ready, Report, ToFront, ToRank

_CHECK_EVERY_S = 0.25


class Ranks:
    def __init__(self, config: RankConfig) -> None:
        """`config` is every rank's, but for its number and its link."""
        self.ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self.on_report: Callable[[Report], None] = lambda report: None
        self._config = config
        self._processes: list[subprocess.Popen[bytes]] = []
        self._links: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._watchdog = Watchdog(config.llm.tp, config.compute.stall_timeout, time.monotonic())

    async def start(self) -> None:
        for rank in range(self._config.llm.tp):
            ours, theirs = socket.socketpair()
            with theirs:
                config = msgspec.structs.replace(self._config, rank=rank, link_fd=theirs.fileno())
                arguments = [msgspec.json.encode(config).decode()]
                descriptors = [config.link_fd, config.arena_fd]
                self._processes.append(
                    spawn("chiasm_llm.rank", arguments, pass_fds=descriptors, own_group=False)
                )
            self._links.append(await asyncio.open_connection(sock=ours))

    def send(self, message: ToRank) -> None:
        writer = self._links[0][1]
        if not writer.is_closing():
            writer.write(frame(message))

    async def run(self) -> None:
        """Raises, naming the rank, when one fails, dies or hangs."""
        await first_to_end(self._watch(), *map(self._listen, range(len(self._links))))

    def kill(self) -> None:
        """Ranks keep nothing that needs saving, and a stuck one answers no other signal."""
        for process in self._processes:
            process.kill()

    async def wait(self) -> None:
        """Waits until the killed ranks have let go of their devices."""
        deadline = time.monotonic() + 10
        while any(p.poll() is None for p in self._processes) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def _listen(self, rank: int) -> None:
        reader, deframer = self._links[rank][0], Deframer(ToFront)
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                for message in deframer.feed(data):
                    if isinstance(message, Report):
                        self.on_report(message)
                    elif isinstance(message, Beat):
                        self._watchdog.hear(rank, message, time.monotonic())
                    elif isinstance(message, Ready):
                        self._watchdog.loading = False
                        self.ready.set_result(message)
                    elif isinstance(message, Failed):
                        raise await self._blame(message.message)
        raise await self._blame(f"Rank {rank} closed its link.")

    async def _blame(self, otherwise: str) -> FatalError:
        """A rank that was killed is the cause; the others only report that they lost it."""
        await asyncio.sleep(_CHECK_EVERY_S)
        for rank, process in enumerate(self._processes):
            if (status := process.poll()) is not None and status < 0:
                return FatalError(f"Rank {rank} {describe_exit(status)}.")
        return FatalError(otherwise)

    async def _watch(self) -> None:
        strikes = 0
        # Two in a row: if this process was paused, the first comes before it has read the beats.
        while strikes < 2:
            await asyncio.sleep(_CHECK_EVERY_S)
            verdict = self._watchdog.verdict(time.monotonic())
            strikes = strikes + 1 if verdict else 0
        for process in self._processes:
            process.send_signal(SIGUSR1)  # dumps its stacks
            await asyncio.sleep(0.05)
        raise FatalError(verdict)
