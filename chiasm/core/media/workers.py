"""The pool of worker processes in which PDFium, libtiff and FFmpeg read users' files."""

import math
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from typing import Any, NamedTuple, Self

import msgspec

from chiasm.core.errors import ChiasmError, Code
from chiasm.core.media import messages
from chiasm.core.media.messages import ReaderName, Reply, WorkerJob

# The cap is on CPU time, so that a busy machine is not taken for a bad file. A worker that hangs
# without using any is given this many times as long.
_WALL_TIME_FACTOR = 4
_START_S = 20
# A document up to this size opens again far sooner than another worker starts.
_SMALL_BYTES = 1 << 20
# No key or token is among the variables that a worker inherits.
_INHERITED = ("PYTHON", "LD_", "PATH", "HOME", "LANG", "LC_")


class File(NamedTuple):
    """A file, and the reader that opens it."""

    reader: ReaderName
    data: bytes
    digest: bytes


class Workers:
    """Runs jobs on files, each within caps on CPU time and memory. Any thread may call it.

    Processes start when they are first needed. Each keeps its last file open, and gets that file's
    next job if it is idle. A worker that fails takes only its own job with it.
    """

    def __init__(
        self, count: int | None = None, *, cpu_s: float = 30, memory_bytes: int = 2 << 30
    ) -> None:
        self.count = count or min(8, max(2, len(os.sched_getaffinity(0))))
        self._cpu_s = cpu_s
        self._memory_bytes = memory_bytes
        self._free = threading.Semaphore(self.count)
        self._lock = threading.Lock()
        self._all: set[_Worker] = set()
        # The least recently used comes first.
        self._idle: list[_Worker] = []
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Running jobs fail at once."""
        with self._lock:
            self._closed = True
            for worker in self._all:
                worker.process.kill()
            while self._idle:
                self._retire(self._idle.pop())

    def run(
        self, file: File, subject: str, method: str, *arguments: Any, cpu_s: float = math.inf
    ) -> tuple[Any, bytes]:
        """Blocks. `subject` begins the message of a failure: "it", or "page 3".

        `cpu_s` lowers the pool's cap for this job.
        """
        cpu_s = min(cpu_s, self._cpu_s)
        with self._free:
            worker = self._take(file)
            same_file, worker.file = worker.file == (file.reader, file.digest), None
            job = WorkerJob(file.reader, method, list(arguments), same_file, cpu_s)
            reply = None
            try:
                messages.send(worker.connection, job, b"" if same_file else file.data)
                reply, pixels = messages.receive(worker.connection, Reply)
            except BlockingIOError:
                raise self._failure(subject, -signal.SIGPROF, cpu_s) from None
            except (EOFError, OSError, msgspec.DecodeError):
                raise self._failure(subject, worker.end(), cpu_s) from None
            finally:
                if reply and not reply.problem:
                    worker.file = file.reader, file.digest
                worker.worth_keeping = file.reader == "video" or len(file.data) > _SMALL_BYTES
                self._give_back(worker, fit=reply is not None and not reply.spent)
        if reply.problem:
            raise ChiasmError(Code.INVALID_IMAGE, f"{subject} {reply.problem}")
        return reply.value, pixels

    def _take(self, file: File) -> "_Worker":
        with self._lock:
            if self._closed:
                raise _closed()
            for dead in [worker for worker in self._idle if worker.process.poll() is not None]:
                self._idle.remove(dead)
                self._retire(dead)
            having = [w for w in self._idle if w.file == (file.reader, file.digest)]
            others = [w for w in self._idle if not w.worth_keeping or len(self._all) == self.count]
            if having or others:
                worker = having[-1] if having else others[0]
                self._idle.remove(worker)
            else:
                worker = _Worker(self._memory_bytes, _START_S + _WALL_TIME_FACTOR * self._cpu_s)
                self._all.add(worker)
            return worker

    def _give_back(self, worker: "_Worker", *, fit: bool) -> None:
        with self._lock:
            if fit and not self._closed:
                self._idle.append(worker)
            else:
                self._retire(worker)

    def _retire(self, worker: "_Worker") -> None:
        self._all.remove(worker)
        worker.end()

    def _failure(self, subject: str, status: int, cpu_s: float) -> ChiasmError:
        if self._closed:
            return _closed()
        if status == -signal.SIGPROF:
            why = f"takes over {cpu_s:g} s to read. It is endless, or far too complex."
        elif status < 0:
            why = (
                f"crashed its decoder ({signal.strsignal(-status)}). It is damaged, or needs over "
                f"{self._memory_bytes >> 20} MiB of memory."
            )
        else:
            message = f"A decoder's process exited with status {status}. The log says why."
            return ChiasmError(Code.INTERNAL_ERROR, message)
        return ChiasmError(Code.INVALID_IMAGE, f"{subject} {why}")


class _Worker:
    """One process of the pool. It exits when its parent's end of the connection closes."""

    def __init__(self, memory_bytes: int, timeout_s: float) -> None:
        # The reader and the digest of the file that it has open.
        self.file: tuple[ReaderName, bytes] | None = None
        self.worth_keeping = False
        self.connection, theirs = socket.socketpair()
        # Python's own timeout would make the socket non-blocking, which defeats MSG_WAITALL.
        self.connection.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.connection.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", int(timeout_s), 0)
            )
        env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "chiasm.core.media.worker", str(memory_bytes)],
                env=env | {"OPENBLAS_NUM_THREADS": "1"},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches the parent alone
            )

    def end(self) -> int:
        """Returns the exit status, which is the process's own if it was already exiting."""
        self.process.kill()
        self.connection.close()
        return self.process.wait()


def _closed() -> ChiasmError:
    return ChiasmError(Code.BACKEND_UNAVAILABLE, "Chiasm is shutting down.")
