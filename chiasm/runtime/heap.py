"""Keeps Python's garbage collector from slowing start-up and stalling steps."""

import gc

_GC_THRESHOLDS = gc.get_threshold()


def collect_rarely() -> None:
    """Makes garbage collections rare until `freeze`. They took a sixth of torch's import time."""
    gc.set_threshold(100_000)


def freeze() -> None:
    """Hides what start-up built from the garbage collector, whose passes would stall steps."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)


def reserve(size_bytes: int) -> None:
    """Does nothing, and goes with its last caller."""
