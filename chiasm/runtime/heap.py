"""Keeps page faults and garbage collection out of requests.

A photo's features pass through thousands of pages, and the first write to each costs several times
the copy itself. The malloc settings are glibc's, and other C libraries go without.
"""

import contextlib
import ctypes
import gc

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_PIECE_BYTES = 1 << 20
_GC_THRESHOLDS = gc.get_threshold()

# malloc gives back only the end of the heap, so one piece there holds all that lies before it.
_anchors: list[bytes] = []


def keep_freed() -> None:
    """Otherwise each buffer of megabytes goes back to the kernel, and the next faults in anew."""
    _set(_TRIM_THRESHOLD, 128 << 20)
    _set(_MMAP_THRESHOLD, 32 << 20)


def share_between_threads() -> None:
    """Otherwise each of gRPC's threads faults in its own heap. Call it before any thread starts."""
    _set(_ARENA_MAX, 1)


def reserve(size_bytes: int) -> None:
    """Faults in this much heap now. It needs the two settings above."""
    pieces = [b"\1" * _PIECE_BYTES for _ in range(size_bytes // _PIECE_BYTES + 1)]
    _anchors.append(pieces[-1])


def collect_rarely() -> None:
    """Until `freeze`. Imports make few cycles, and collecting took a sixth of torch's import."""
    gc.set_threshold(100_000)


def freeze() -> None:
    """Hides what start-up built from the garbage collector, whose passes would stall steps."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)


def _set(parameter: int, value: int) -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(parameter, value)
