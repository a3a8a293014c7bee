"""The thread that gathers waiting tiles, of any requests, into batches for the runner."""

import asyncio
import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from chiasm.core.errors import ChiasmError, FatalError
from chiasm_encoder.runner import Launched, Rows, TowerRunner

_POLL_S = 0.0002


class EncodeTask(NamedTuple):
    pixels: Tensor
    result: "asyncio.Future[Rows | ChiasmError]"
    # The lowest goes first: prefill needs images in the order asked for, not in that of decoding.
    turn: int = 0


class Batcher:
    def __init__(self, runner: TowerRunner, stall_timeout_s: float) -> None:
        self.tiles_encoded = 0
        self._runner = runner
        self._stall_timeout_s = stall_timeout_s
        self._queue: queue.SimpleQueue[Sequence[EncodeTask]] = queue.SimpleQueue()
        self._waiting: list[EncodeTask] = []
        self._busy = False
        self._failure: Exception | None = None

    def submit(self, jobs: Sequence[EncodeTask]) -> None:
        """A job whose result is cancelled before its batch begins costs nothing.

        Any thread may call this.
        """
        self._queue.put(jobs)

    def check_device(self) -> None:
        """Runs a blank tile, so that a sticky CUDA error from another thread ends the process."""
        self.submit([EncodeTask(self._runner.blank, asyncio.get_running_loop().create_future())])

    async def run(self) -> None:
        """Raises if the device fails or hangs: its state is unknown, so the process must end."""
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._work, args=(loop,), name="tower", daemon=True).start()
        progress, since = -1, time.monotonic()
        while True:
            await asyncio.sleep(0.25)
            if self._failure is not None:
                raise FatalError(f"The vision tower failed: {self._failure!r}") from self._failure
            if not self._busy or self._runner.progress != progress:
                progress, since = self._runner.progress, time.monotonic()
            elif time.monotonic() - since > self._stall_timeout_s:
                raise FatalError(
                    f"The vision tower made no progress for {self._stall_timeout_s:g} s "
                    "(--stall-timeout)."
                )

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        """On a GPU the next batch is launched before the last one's rows are handed out."""
        runner = self._runner
        launched: deque[tuple[list[EncodeTask], Launched]] = deque()
        try:
            runner.attach()
            while True:
                self._busy = bool(launched)
                batch = self._next_batch(_POLL_S if launched else None)
                self._busy = True
                if batch:
                    launched.append((batch, runner.launch([job.pixels for job in batch])))
                if len(launched) > 1 or (launched and launched[0][1].ready()):
                    batch, done = launched.popleft()
                    for job, result in zip(batch, runner.collect(done), strict=True):
                        self.tiles_encoded += 1
                        loop.call_soon_threadsafe(_deliver, job.result, result)
        except Exception as error:
            self._failure = error

    def _next_batch(self, timeout_s: float | None) -> list[EncodeTask]:
        waiting = self._waiting
        with contextlib.suppress(queue.Empty):
            while not (waiting and self._queue.empty()):
                waiting += self._queue.get(timeout=timeout_s)
        waiting = [job for job in waiting if not job.result.done()]
        waiting.sort(key=lambda job: job.turn)
        # Equal parts: nine tiles go as five and four, not as eight and one.
        size = math.ceil(len(waiting) / (math.ceil(len(waiting) / self._runner.max_tiles) or 1))
        batch, self._waiting = waiting[:size], waiting[size:]
        return batch


def _deliver(future: "asyncio.Future[Rows | ChiasmError]", result: Rows | ChiasmError) -> None:
    if not future.done():
        future.set_result(result)
