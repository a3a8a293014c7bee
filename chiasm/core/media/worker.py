"""A worker process: it answers jobs on its standard input, a socket, until that closes."""

import contextlib
import importlib
import resource
import signal
import socket
import sys
import warnings
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from chiasm.core.errors import ChiasmError, is_bug
from chiasm.core.media import messages
from chiasm.core.media.messages import Reply, WorkerJob


class _Server:
    """Holds the open file, and turns whatever goes wrong with it into a reply."""

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._reader: Any = None

    def answer(self, job: WorkerJob, data: bytes) -> tuple[Reply, bytes]:
        module = importlib.import_module(f"chiasm.core.media.readers.{job.reader}")
        # The signal's default action ends the process, even inside a library's endless loop.
        signal.setitimer(signal.ITIMER_PROF, job.cpu_s)
        try:
            if not job.same_file:
                self._reader = None
                self._reader = module.Reader(data)
            value, pixels = getattr(self._reader, job.method)(*job.arguments), b""
            if isinstance(value, Image.Image):
                pixels, value = value.tobytes(), value.size
        except ChiasmError as error:
            return Reply(problem=error.message.removeprefix("it ")), b""
        except MemoryError:
            problem = f"needs over {self._memory_bytes >> 20} MiB of memory to read."
            return Reply(problem=problem, spent=True), b""
        except Exception as error:  # the libraries raise many types
            if is_bug(error):
                raise  # the traceback goes to the log, and the parent reports an internal error
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            return Reply(problem=f"is truncated or corrupt ({cause})."), b""
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        # The libraries' caches grow from page to page, and must not count against a later one.
        spent = psutil.Process().memory_info().data > self._memory_bytes // 2
        return Reply(value, spent=spent), pixels


def main(memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if the machine runs out of memory, this process goes first
        Path("/proc/self/oom_score_adj").write_text("1000")
    warnings.simplefilter("ignore")
    # A duplicate, so that the parent sees the connection end only once there is an exit status.
    connection, server = socket.socket(fileno=socket.dup(0)), _Server(memory_bytes)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            messages.send(connection, *server.answer(*messages.receive(connection, WorkerJob)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
