"""Tunes glibc's malloc and Python's garbage collector, so that neither delays a request.

A photo's features fill thousands of memory pages, and the page fault on the first write to each
costs several times as much as the copy itself.
"""

import ctypes
import gc

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_CHUNK_BYTES = 1 << 20
_GC_THRESHOLDS = gc.get_threshold()

# malloc shrinks the heap only from its end, so one live allocation there keeps all of it mapped.
_anchors: list[bytes] = []


def keep_freed() -> None:
    """Makes malloc reuse large freed buffers, instead of returning their pages to the kernel."""
    _set(_TRIM_THRESHOLD, 128 << 20)
    _set(_MMAP_THRESHOLD, 32 << 20)


def share_between_threads() -> None:
    """Gives all threads one heap, and so its reserved pages. Call it before any thread starts."""
    _set(_ARENA_MAX, 1)


def reserve(size_bytes: int) -> None:
    """Touches this much heap now, so that requests need not. It needs the two settings above."""
    chunks = [b"\1" * _CHUNK_BYTES for _ in range(size_bytes // _CHUNK_BYTES + 1)]
    _anchors.append(chunks[-1])


def collect_rarely() -> None:
    """Makes garbage collections rare until `freeze`. They took a sixth of torch's import time."""
    gc.set_threshold(100_000)


def freeze() -> None:
    """Hides what start-up built from the garbage collector, whose passes would stall steps."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)


def _set(parameter: int, value: int) -> None:
    ctypes.CDLL(None).mallopt(parameter, value)
