"""Settings of Python's garbage collector, and of malloc."""

import ctypes
import gc

_M_ARENA_MAX = -8
_GC_THRESHOLDS = gc.get_threshold()


def share_between_threads() -> None:
    """Gives all threads one malloc arena. Call it before any thread starts.

    Each arena keeps the memory that its thread has freed. In the gateway's stress test, resident
    memory grew by 292 MiB with one arena, and by 382 MiB with the 16 that two cores get by default.
    """
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def collect_rarely() -> None:
    """Makes garbage collections rare until `freeze`. They took a sixth of torch's import time."""
    gc.set_threshold(100_000)


def freeze() -> None:
    """Hides what start-up built from the garbage collector, whose passes would stall steps."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
