"""Keeps one service's process running."""

import contextlib
import itertools
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from chiasm.core.errors import FatalError
from chiasm.runtime.process import describe_exit

log = logging.getLogger(__name__)

_MAX_FAILURES = 5
# A restarted service has recovered once it has been ready for this long.
_RECOVERED_AFTER_S = 5.0
_PROBE_EVERY_S = 0.5
# Loading may keep a process from answering for much longer than serving does.
_LOADING_STALL_S = 300.0


@dataclass(frozen=True)
class HealthChecks:
    """How to check on a service: two probes that take a timeout, and the silence that is a hang."""

    is_live: Callable[[float], bool]
    is_ready: Callable[[float], bool]
    stall_s: float


class _Run:
    """One start of a service: its process, and a thread for the probes, which may block."""

    def __init__(self, process: subprocess.Popen[bytes], probes: HealthChecks) -> None:
        self.process = process
        self.ready_since: float | None = None
        self._probes = probes
        self._silent_s = 0.0
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="probe", daemon=True)
        self._thread.start()

    def failure(self) -> str | None:
        if (status := self.process.poll()) is not None:
            return describe_exit(status)
        if self._silent_s > max(self._probes.stall_s, 0 if self.ready_since else _LOADING_STALL_S):
            return f"has not answered for {self._silent_s:.0f} s (--stall-timeout)"
        return None

    def kill(self) -> None:
        """Kills the whole process group, so that no rank outlives its service."""
        self._ended.set()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _watch(self) -> None:
        timeout_s = min(self._probes.stall_s / 2, 5)
        while not self._ended.wait(_PROBE_EVERY_S):
            began = time.monotonic()
            if self._probes.is_live(timeout_s):
                self._silent_s = 0
                if not self.ready_since and self._probes.is_ready(timeout_s):
                    self.ready_since = began
            else:  # capped, in case the delay was this process being suspended
                self._silent_s += _PROBE_EVERY_S + min(time.monotonic() - began, timeout_s)


class Supervised:
    """A service that is restarted when it exits or stops answering."""

    def __init__(
        self, name: str, start: Callable[[int], subprocess.Popen[bytes]], probes: HealthChecks
    ) -> None:
        """`start` takes the number of restarts so far."""
        self._name, runs = name, itertools.count()
        self._start: Callable[[], _Run] = lambda: _Run(start(next(runs)), probes)
        self._run: _Run | None = self._start()
        self._failures = 0
        self._restart_at = 0.0

    def check(self, *, restart: bool) -> None:
        """Restarts a failed service with back-off, and raises when it is time to give up."""
        now = time.monotonic()
        if (run := self._run) is None:
            if now >= self._restart_at:
                self._run = self._start()
        elif failure := run.failure():
            self.wait_or_kill(0)
            self._failures += 1
            what = f"The {self._name} {failure}"
            if not restart:
                raise FatalError(f"{what}. Its log, above, says why.")
            if self._failures >= _MAX_FAILURES:
                raise FatalError(
                    f"{what}, and has failed {self._failures} times in a row. Giving up."
                )
            delay_s = 2 ** (self._failures - 1) - 1
            log.error("%s. Restarting it in %d s.", what, delay_s)
            self._restart_at = now + delay_s
        elif run.ready_since and now - run.ready_since > _RECOVERED_AFTER_S:
            self._failures = 0

    def terminate(self) -> None:
        if self._run:
            self._run.process.terminate()

    def wait_or_kill(self, deadline: float) -> None:
        if run := self._run:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    run.process.wait(max(0, deadline - time.monotonic()))
            finally:
                run.kill()
                self._run = None
