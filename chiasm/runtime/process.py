"""How a Chiasm process starts, stops and starts others."""

import asyncio
import contextlib
import faulthandler
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from typing import Any

import uvloop
from setproctitle import setproctitle

from chiasm.core.errors import FatalError
from chiasm.observe.logs import set_up_logging
from chiasm.options import CommonOptions
from chiasm.runtime import heap
from chiasm.runtime.status import hide_downloads_in_a_pipe

log = logging.getLogger(__name__)

_PARENT_VARIABLE = "_CHIASM_PARENT_PID"


def set_up_process(title: str, options: CommonOptions, *, one_heap: bool = False) -> None:
    """Sets up a service or rank process. Call it before torch is imported or a thread starts."""
    heap.collect_rarely()
    if one_heap:
        heap.share_between_threads()
    heap.keep_freed()
    # Without this, the title overwrites the environment that /proc shows.
    os.environ.setdefault("SPT_NOENV", "1")
    setproctitle(title)
    set_up_logging(title, options)
    hide_downloads_in_a_pipe()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    # Ranks and encoders share the cores, so idle OpenMP threads must soon stop spinning.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # oneDNN keeps megabytes for each shape that it has multiplied, by default for 1,024 shapes.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    # The longest that a worker thread can hold the GIL while the event loop waits for it.
    sys.setswitchinterval(0.0005)
    if parent := os.environ.pop(_PARENT_VARIABLE, None):
        threading.Thread(target=_exit_with_parent, args=(int(parent),), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def spawn(
    module: str,
    arguments: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    own_group: bool = True,
) -> subprocess.Popen[bytes]:
    """Starts `python -m module`, which exits when this process does.

    With `own_group`, Ctrl-C reaches the parent alone, which then stops its children in order.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env={**os.environ, **(env or {}), _PARENT_VARIABLE: str(os.getpid())},
        stdin=subprocess.DEVNULL,
        stdout=2,  # the parent's standard output carries answers alone
        pass_fds=pass_fds,
        start_new_session=own_group,
    )


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (is the machine out of memory?)" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status}{hint}"


def run_service(main: Coroutine[Any, Any, None]) -> None:
    """Runs `main`, then ends the process. SIGTERM and SIGINT cancel it, so that it drains."""

    async def run() -> None:
        task = asyncio.ensure_future(main)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with exiting(), contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(run())


@contextlib.contextmanager
def exiting() -> Iterator[None]:
    """Ends the process after the block with os._exit, as a normal exit waits for hung threads."""
    status = 1
    try:
        yield
        status = 0
    except FatalError as error:
        log.error("%s", error)
    except Exception:
        log.exception("stopped by an unexpected error")
    finally:
        sys.stderr.flush()
        os._exit(status)


async def first_to_end(*jobs: Coroutine[Any, Any, Any]) -> None:
    """Runs the jobs until one returns or raises, then cancels the others."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
