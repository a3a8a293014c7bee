"""Tries a new grammar in a process that may die of it.

llguidance recurses over a schema, so a client's grammar can overflow its stack. It can also take
any amount of time or memory. On rank 0 that would end every request.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_SECONDS = 10
_MEMORY_BYTES = 2 << 30
# Less than the threads that use the grammar afterwards have.
_STACK_BYTES = 1 << 20


class Trial(threading.local):
    """Each thread that asks keeps a process, for as long as that lives."""

    _process: subprocess.Popen[bytes] | None = None

    def survives(self, grammar: str) -> bool:
        if self._process is None or self._process.poll() is not None:
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(grammar.encode().hex().encode() + b"\n")
            process.stdin.flush()
        if process.stdout.read(1):
            return True
        process.wait()
        return False


def _try_each() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        signal.alarm(_SECONDS)
        LLMatcher(tokenizer, bytes.fromhex(line).decode(), log_level=0).compute_bitmask()
        signal.alarm(0)
        os.write(1, b".")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try_each).start()
