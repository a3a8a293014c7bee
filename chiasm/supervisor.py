"""Keeps one service's process running."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable

from chiasm.errors import FatalError
from chiasm.process import describe_exit, spawn

log = logging.getLogger(__name__)

_MAX_FAILURES = 5
# A restarted service has recovered once it has been ready for this long.
_RECOVERED_AFTER_S = 5.0


class Supervised:
    def __init__(
        self, name: str, module: str, arguments: list[str], is_ready: Callable[[], bool]
    ) -> None:
        self.name = name
        self.is_ready = is_ready
        self._command = module, arguments
        self._process: subprocess.Popen[bytes] | None = spawn(*self._command)
        self._failures = 0
        self._restart_at = 0.0
        self._ready_since: float | None = None

    def check(self, *, restart: bool) -> None:
        """Restarts a failed service with back-off, and raises when it is time to give up."""
        now = time.monotonic()
        if self._process is None:
            if now >= self._restart_at:
                self._process = spawn(*self._command)
        elif (status := self._process.poll()) is not None:
            self._kill(self._process)
            self._failures, self._ready_since = self._failures + 1, None
            what = f"The {self.name} {describe_exit(status)}"
            if not restart:
                raise FatalError(f"{what}. Its log, above, says why.")
            if self._failures >= _MAX_FAILURES:
                raise FatalError(
                    f"{what}, and has failed {self._failures} times in a row. Giving up."
                )
            delay_s = 2 ** (self._failures - 1) - 1
            log.error("%s. Restarting it in %d s.", what, delay_s)
            self._restart_at = now + delay_s
        elif self._failures and self._ready_since is None:
            self._ready_since = now if self.is_ready() else None
        elif self._ready_since is not None and now - self._ready_since > _RECOVERED_AFTER_S:
            self._failures, self._ready_since = 0, None

    def terminate(self) -> None:
        if self._process is not None:
            self._process.terminate()

    def wait_or_kill(self, deadline: float) -> None:
        if (process := self._process) is not None:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
            finally:
                self._kill(process)

    def _kill(self, process: subprocess.Popen[bytes]) -> None:
        """The whole group, so that no rank outlives its service."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        self._process = None
