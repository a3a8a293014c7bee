"""A line on the terminal that says what a command is waiting for."""

import itertools
import os
import sys
import threading
import time
from typing import Self

_FRAME_S = 0.1
_FRAMES = "|/-\\"
_CLEAR_LINE = "\x1b[K"


def hide_downloads_in_a_pipe() -> None:
    """Keeps the hub client's progress bars out of logs. Call it before that client is imported."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


class Status:
    """Shows `text` and the seconds so far on standard error, from entering until `close`.

    In a pipe it shows nothing. The cursor stays at the line's start, so that the log lines of other
    processes replace it.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw, name="status", daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _draw(self) -> None:
        began, frames = time.monotonic(), itertools.cycle(_FRAMES)
        while not self._closed.wait(_FRAME_S):
            line = f"{next(frames)} {self.text} ({time.monotonic() - began:.0f} s)"
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(_CLEAR_LINE + line[: width - 1], end="\r", file=sys.stderr, flush=True)
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
