"""The thread that gathers waiting tiles, of any requests, into batches for the runner."""

import asyncio
import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from chiasm.core.errors import FatalError
from chiasm.runtime.gpu_claim import GpuClaim
from chiasm_encoder.runner import Launched, TileResult, TowerRunner

_POLL_S = 0.0002
_WATCHDOG_INTERVAL_S = 0.25
# A stall shows in health checks after this share of --stall-timeout, before it ends the process.
_UNHEALTHY_SHARE = 0.75


class EncodeTask(NamedTuple):
    """One tile that waits for the tower."""

    pixels: Tensor
    # The feature rows that it gives.
    rows: int
    result: "asyncio.Future[TileResult]"
    # The lowest goes first: prefill needs images in the order asked for, not in that of decoding.
    order: int = 0
    # The number of its LoRA adapter. A batch has one.
    adapter: int = 0


class Batcher:
    """Feeds the tower from a thread of its own, and watches that thread for hangs.

    Tiles share batches up to the runner's budget. Large tiles run one at a time and in steps, and
    split the device's time evenly with the batches.
    """

    def __init__(self, runner: TowerRunner, stall_timeout_s: float) -> None:
        # Why the tower seems to hang, while it does.
        self.problem: str | None = None
        self._runner = runner
        self._stall_timeout_s = stall_timeout_s
        self._queue: queue.SimpleQueue[Sequence[EncodeTask]] = queue.SimpleQueue()
        self._waiting: list[EncodeTask] = []
        self._launched: deque[tuple[list[EncodeTask], Launched]] = deque()
        self._large: tuple[EncodeTask, Generator[None, None, TileResult]] | None = None
        self._busy = False
        self._claim = GpuClaim()
        self._failure: Exception | None = None

    def submit(self, tasks: Sequence[EncodeTask]) -> None:
        """A task whose result is cancelled before its batch begins costs nothing.

        Any thread may call this.
        """
        self._queue.put(tasks)

    def check_device(self) -> None:
        """Runs a grey tile, so that a sticky CUDA error from another thread ends the process."""
        self.submit([EncodeTask(*self._runner.grey, asyncio.get_running_loop().create_future())])

    async def run(self) -> None:
        """Raises if the device fails or hangs: its state is unknown, so the process must end."""
        threading.Thread(target=self._work, name="tower", daemon=True).start()
        progress, since = -1, time.monotonic()
        while True:
            await asyncio.sleep(_WATCHDOG_INTERVAL_S)
            if self._failure is not None:
                raise FatalError(f"The vision tower failed: {self._failure!r}") from self._failure
            if not self._busy or self._runner.progress != progress:
                progress, since = self._runner.progress, time.monotonic()
            stalled_s, self.problem = time.monotonic() - since, None
            if stalled_s > _UNHEALTHY_SHARE * self._stall_timeout_s:
                self.problem = f"the vision tower has made no progress for {stalled_s:.0f} s"
            if stalled_s > self._stall_timeout_s:
                raise FatalError(
                    f"The vision tower made no progress for {self._stall_timeout_s:g} s "
                    "(--stall-timeout)."
                )

    def _work(self) -> None:
        try:
            self._runner.attach()
            with torch.inference_mode():
                while True:
                    self._iterate()
        except Exception as error:
            self._failure = error

    def _iterate(self) -> None:
        """On a GPU, more work is queued before the last batch's rows are handed out."""
        self._receive()
        began, launched = time.monotonic(), self._launched
        if batch := self._take_batch():
            tiles = [task.pixels for task in batch]
            launched.append((batch, self._runner.launch(tiles, batch[0].adapter)))
        if self._step_large():
            while launched:
                self._collect()
            # The large tile now gets as much time as the batch has had.
            until = 2 * time.monotonic() - began if batch else 0
            while time.monotonic() < until and self._step_large():
                pass
        elif len(launched) > 1 or (launched and launched[0][1].ready()):
            self._collect()

    def _receive(self) -> None:
        """Takes in new tasks. It waits for some only if there is nothing else to do."""
        self._busy = bool(self._waiting or self._large or self._launched)
        self._claim.set(self._busy)
        if not (self._waiting or self._large):
            with contextlib.suppress(queue.Empty):
                self._waiting += self._queue.get(timeout=_POLL_S if self._launched else None)
        self._busy = True
        self._claim.set(True)
        while not self._queue.empty():
            self._waiting += self._queue.get()
        self._waiting = [task for task in self._waiting if not task.result.done()]
        self._waiting.sort(key=lambda task: task.order)

    def _take_batch(self) -> list[EncodeTask]:
        """The oldest tiles that fit the budget. Large ones, and other adapters', stay behind."""
        runner = self._runner
        candidates = [task for task in self._waiting if task.rows <= runner.large_rows]
        candidates = [task for task in candidates if task.adapter == candidates[0].adapter]
        total = sum(task.rows for task in candidates)
        # Batches of equal size: nine tiles go as five and four, not as eight and one.
        target = total / max(1, math.ceil(total / runner.batch_rows))
        batch: list[EncodeTask] = []
        rows = 0
        for task in candidates[: runner.batch_tiles]:
            if batch and (rows >= target or rows + task.rows > runner.batch_rows):
                break
            batch.append(task)
            rows += task.rows
        self._remove(batch)
        return batch

    def _step_large(self) -> bool:
        """Runs one step of the oldest large tile. False if there is none."""
        if self._large is None:
            large = (task for task in self._waiting if task.rows > self._runner.large_rows)
            if (oldest := next(large, None)) is None:
                return False
            self._remove([oldest])
            self._large = oldest, self._runner.run_in_steps(oldest.pixels, oldest.adapter)
        task, steps = self._large
        if task.result.done():  # cancelled
            self._large = None
            return True
        try:
            next(steps)
        except StopIteration as end:
            self._large = None
            _deliver(task, end.value)
        return True

    def _remove(self, tasks: list[EncodeTask]) -> None:
        taken = {task.result for task in tasks}
        self._waiting = [task for task in self._waiting if task.result not in taken]

    def _collect(self) -> None:
        batch, launched = self._launched.popleft()
        for task, result in zip(batch, self._runner.collect(launched), strict=True):
            _deliver(task, result)


def _deliver(task: EncodeTask, result: TileResult) -> None:
    task.result.get_loop().call_soon_threadsafe(_resolve, task.result, result)


def _resolve(future: "asyncio.Future[TileResult]", result: TileResult) -> None:
    if not future.done():
        future.set_result(result)
