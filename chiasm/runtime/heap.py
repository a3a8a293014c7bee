"""Settings of Python's garbage collector, and of malloc."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_GC_THRESHOLDS = gc.get_threshold()


def share_between_threads() -> None:
    """Gives all threads one malloc arena. Call it before any thread starts.

    Each arena keeps the memory that its thread has freed. In the gateway's stress test, resident
    memory grew by 292 MiB with one arena, and by 382 MiB with the 16 that two cores get by default.
    """
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def keep_freed() -> None:
    """Makes malloc keep freed buffers of megabytes, such as messages of feature rows.

    Otherwise each goes back to the kernel, and the next one's pages fault in anew. For a photo of
    1,400 rows of 4,096, that was 5,400 faults in the LLM front, and a transfer of 25 ms in place of
    12 (two cores of an EPYC). The values are the most that glibc's own adjustment would reach.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def collect_rarely() -> None:
    """Makes garbage collections rare until `freeze`. They took a sixth of torch's import time."""
    gc.set_threshold(100_000)


def freeze() -> None:
    """Hides what start-up built from the garbage collector, whose passes would stall steps."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
