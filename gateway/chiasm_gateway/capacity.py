"""Bounds what the gateway holds for its requests, before the LLM service has had its say."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from chiasm.core.errors import ChiasmError, Code

MAX_HELD_BYTES = 2 << 30
MAX_PREPARING = 4096
_TURNS, _TURN_S = 3, 0.02

Result = TypeVar("Result")

# Takes the bytes that a request now holds in addition, or with a minus those it has let go.
Hold = Callable[[int], None]


class Capacity:
    def __init__(self) -> None:
        self._held_bytes = 0
        self._preparing = 0
        self._lock = threading.Lock()
        self._turns = asyncio.Semaphore(_TURNS)

    @contextlib.contextmanager
    def share(self) -> Iterator[Hold]:
        """One request's account. A thread that outlives its cancelled request is ignored."""
        own_bytes, ended = 0, False

        def hold(size: int) -> None:
            nonlocal own_bytes
            with self._lock:
                if ended:
                    return
                if self._held_bytes + size > MAX_HELD_BYTES:
                    raise _full(f"{self._held_bytes >> 20} MiB of requests")
                own_bytes += size
                self._held_bytes += size

        try:
            yield hold
        finally:
            with self._lock:
                self._held_bytes -= own_bytes
                ended = True

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        if self._preparing >= MAX_PREPARING:
            raise _full(f"{self._preparing} requests to prepare")
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    async def in_turn(self, work: Callable[[], Result]) -> Result:
        """Runs `work` in a thread, a few at a time. Work that takes long gives up its turn.

        All at once, a burst's threads would keep the event loop from the GIL, and its first request
        would reach the GPU with its last.
        """
        await self._turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            turn.callback(asyncio.get_running_loop().call_later(_TURN_S, turn.close).cancel)
            return await asyncio.to_thread(work)


def _full(what: str) -> ChiasmError:
    return ChiasmError(Code.OVERLOADED, f"The gateway is full, with {what}. Retry later.")
