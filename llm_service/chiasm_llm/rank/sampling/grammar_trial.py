"""Tries a new grammar in a process that may die of it.

llguidance recurses over a schema, so a client's grammar can overflow its stack. It can also take
any amount of time or memory. On rank 0 that would end every request.
"""

import contextlib
import enum
import os
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_MEMORY_BYTES = 2 << 30
# Less than the threads that use the grammar afterwards have.
_STACK_BYTES = 1 << 20


class Verdict(enum.Enum):
    PASSED = enum.auto()
    OUT_OF_TIME = enum.auto()
    # It overflowed the stack or the limit on memory, as it would again.
    CRASHED = enum.auto()
    # The process was killed or could not start, which says nothing about the grammar.
    INTERRUPTED = enum.auto()


_VERDICTS: dict[int, Verdict] = {
    signal.SIGPROF: Verdict.OUT_OF_TIME,
    signal.SIGSEGV: Verdict.CRASHED,
    signal.SIGBUS: Verdict.CRASHED,
    signal.SIGABRT: Verdict.CRASHED,
}


class Trial(threading.local):
    """A child process for each thread that asks, kept for as long as it lives."""

    _process: subprocess.Popen[bytes] | None = None

    def run(self, grammar: str, cpu_s: float) -> Verdict:
        """The limit is on CPU time, so that a busy machine cannot make a grammar fail."""
        if self._process is None or self._process.poll() is not None:
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            try:
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
            except OSError:
                return Verdict.INTERRUPTED
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{cpu_s} {grammar.encode().hex()}\n".encode())
            process.stdin.flush()
        if process.stdout.read(1):
            return Verdict.PASSED
        process.communicate()
        return _VERDICTS.get(-process.returncode, Verdict.INTERRUPTED)


def _try_each() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        cpu_s, grammar = line.split()
        signal.setitimer(signal.ITIMER_PROF, float(cpu_s))
        try:
            LLMatcher(tokenizer, bytes.fromhex(grammar).decode(), log_level=0).compute_bitmask()
        except BaseException:  # a Rust panic is not an Exception
            os.abort()
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(1, b".")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try_each).start()
