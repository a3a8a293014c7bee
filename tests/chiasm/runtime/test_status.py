"""The line that shows on a terminal what a command waits for."""

import os
import pty
import sys
import time

from chiasm.runtime.status import Status


def test_a_terminal_shows_each_stage_and_is_left_clean(monkeypatch):
    ours, theirs = pty.openpty()
    shown = ""
    with open(theirs, "w") as terminal, open(ours, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setenv("TERM", "xterm")
        with Status("") as status:
            for status.text in ("Loading", "Warming up"):
                while f"{status.text} (" not in shown:
                    shown += screen.read(4096).decode()
        os.write(theirs, b"answer")
        while not shown.endswith("answer"):
            shown += screen.read(4096).decode()
    assert shown.endswith("\r\x1b[Kanswer") and "\n" not in shown


def test_a_pipe_gets_nothing(capfd):
    with Status("Loading"):
        time.sleep(0.25)
    assert capfd.readouterr() == ("", "")
