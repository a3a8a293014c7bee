"""The line that shows on a terminal what a command waits for."""

import os
import pty
import subprocess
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


def test_a_services_log_has_no_progress_bars(monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    script = """
from chiasm.options import CommonOptions
from chiasm.runtime.process import set_up_process
set_up_process("chiasm-llm", CommonOptions())
from huggingface_hub.utils import tqdm
list(tqdm(range(3)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
