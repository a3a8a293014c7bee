"""The thread that gathers waiting tiles, of any requests, into batches for the runner."""

import asyncio
import queue
import threading
import time
from collections.abc import Sequence

from torch import Tensor

from chiasm.errors import ChiasmError, FatalError
from chiasm_encoder.runner import Rows, Runner

Job = tuple[Tensor, "asyncio.Future[Rows | ChiasmError]"]


class Batcher:
    def __init__(self, runner: Runner, stall_timeout_s: float) -> None:
        self.tiles_encoded = 0
        self._runner = runner
        self._stall_timeout_s = stall_timeout_s
        self._queue: queue.SimpleQueue[Sequence[Job]] = queue.SimpleQueue()
        self._busy = False
        self._failure: Exception | None = None

    def submit(self, jobs: Sequence[Job]) -> None:
        """Each future gets its tile's result. One that is cancelled first costs nothing."""
        self._queue.put(jobs)

    def check_device(self) -> None:
        """Runs a blank tile, so that a sticky CUDA error from another thread ends the process."""
        self.submit([(self._runner.blank, asyncio.get_running_loop().create_future())])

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
        waiting: list[Job] = []
        try:
            self._runner.attach()
            while True:
                while not waiting or not self._queue.empty():
                    waiting += self._queue.get()
                waiting = [job for job in waiting if not job[1].done()]
                size = self._runner.max_tiles
                batch, waiting = waiting[:size], waiting[size:]
                if batch:
                    self._busy = True
                    results = self._runner.run([pixels for pixels, _ in batch])
                    self._busy = False
                    self.tiles_encoded += len(batch)
                    loop.call_soon_threadsafe(_deliver, batch, results)
        except Exception as error:
            self._failure = error


def _deliver(batch: list[Job], results: list[Rows | ChiasmError]) -> None:
    for (_, future), result in zip(batch, results, strict=True):
        if not future.done():
            future.set_result(result)
