"""The one account of the memory that requests take in the gateway (--request-memory-mib).

One part is for what requests keep while they wait and run: bodies, image files, token ids and
replies. A request that finds it full gets a 429. An equal part is workspace for parsing and
tokenizing, which need many times their input for a moment. Work waits for its workspace.
"""

import asyncio
import contextlib
import contextvars
import heapq
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from chiasm.core.errors import ChiasmError, Code

# The share of each part. The rest is for memory that is freed but still resident: under a mix of
# costly requests, the process grew by up to 1.2 times the two parts.
_PART = 3 / 8
# A request's connection, tasks and settings.
_BYTES_PER_REQUEST = 32 << 10
# If a whole burst ran in threads at once, they would keep the GIL from the event loop, and its
# first request would reach the GPU together with its last.
_THREAD_SLOTS = 3
# Work that takes longer gives its slot away, so that it holds up no small request.
_SLOT_S = 0.02

Result = TypeVar("Result")


class Memory:
    """The gateway's budget of bytes, and the threads that work within it."""

    def __init__(self, limit_bytes: int) -> None:
        self.kept_limit_bytes = self.workspace_limit_bytes = int(limit_bytes * _PART)
        self.kept_bytes = 0
        self.workspace_bytes = 0
        self.lock = threading.Lock()
        self._slots = asyncio.Semaphore(_THREAD_SLOTS)
        # A heap of the work that waits for workspace: the smallest first, and then the oldest.
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @contextlib.contextmanager
    def account(self) -> Iterator["Account"]:
        """Opens a request's account. All that it was charged comes back when the block ends."""
        account = Account(self)
        try:
            account.charge(_BYTES_PER_REQUEST)
            yield account
        finally:
            account.close()

    async def run(self, work: Callable[[], Result], workspace_bytes: int) -> Result:
        """Runs `work` in a thread, once the workspace that it needs is free."""
        if workspace_bytes > self.workspace_limit_bytes:
            raise _too_large("to be read", workspace_bytes, self.workspace_limit_bytes)
        loop = asyncio.get_running_loop()
        granted = loop.create_future()
        heapq.heappush(self._waiting, (workspace_bytes, next(self._arrivals), granted))
        self._grant()
        try:
            await granted
            await self._slots.acquire()
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._free(workspace_bytes)
            raise
        with contextlib.ExitStack() as slot:
            slot.callback(self._slots.release)
            slot.callback(loop.call_later(_SLOT_S, slot.close).cancel)
            thread = loop.run_in_executor(None, contextvars.copy_context().run, work)
            # A thread outlives a cancelled request, and keeps its workspace until it ends.
            thread.add_done_callback(lambda _: self._free(workspace_bytes))
            try:
                await asyncio.wait([thread])
                return thread.result()
            finally:
                # An exception's traceback holds this frame, so the frame must not hold the
                # exception: the cycle would keep the body alive until a garbage collection.
                thread.add_done_callback(asyncio.Future.exception)
                del thread

    def _free(self, workspace_bytes: int) -> None:
        self.workspace_bytes -= workspace_bytes
        self._grant()

    def _grant(self) -> None:
        """Wakes only the work that now fits. Waking all of a burst would take quadratic time."""
        waiting = self._waiting
        while waiting and self.workspace_bytes + waiting[0][0] <= self.workspace_limit_bytes:
            size_bytes, _, granted = heapq.heappop(waiting)
            if not granted.cancelled():
                self.workspace_bytes += size_bytes
                granted.set_result(None)


class Account:
    """The bytes that one request keeps. Any thread may charge it."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._bytes = 0
        self._closed = False

    def charge(self, size_bytes: int) -> None:
        """Raises if there is no room: 429 if others take it, and 413 if there could never be."""
        memory = self._memory
        with memory.lock:
            if self._closed:
                return
            if self._bytes + size_bytes > memory.kept_limit_bytes:
                raise _too_large(
                    "with its reply", self._bytes + size_bytes, memory.kept_limit_bytes
                )
            if memory.kept_bytes + size_bytes > memory.kept_limit_bytes:
                raise ChiasmError(
                    Code.OVERLOADED,
                    f"The gateway is full, with {memory.kept_bytes >> 20} MiB of requests "
                    "(--request-memory-mib). Retry later.",
                )
            self._bytes += size_bytes
            memory.kept_bytes += size_bytes

    def refund(self, size_bytes: int) -> None:
        self.charge(-size_bytes)

    def close(self) -> None:
        with self._memory.lock:
            self._memory.kept_bytes -= self._bytes
            self._bytes, self._closed = 0, True


def _too_large(purpose: str, needed_bytes: int, limit_bytes: int) -> ChiasmError:
    return ChiasmError(
        Code.REQUEST_TOO_LARGE,
        f"The request needs {needed_bytes >> 20} MiB or more {purpose}, and the gateway has "
        f"{limit_bytes >> 20} MiB for that (see --request-memory-mib).",
    )
