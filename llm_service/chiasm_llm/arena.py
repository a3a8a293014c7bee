"""The shared memory in which the front leaves feature rows for rank 0."""

import mmap
import os
import tempfile

import numpy as np
import numpy.typing as npt

from chiasm.models import ModelSpec

# fp16 [pages, rows of a tile, columns]. The scheduler says who may write each page.
Arena = npt.NDArray[np.float16]


def create_arena(spec: ModelSpec, size_bytes: int) -> int:
    """Returns a descriptor. The memory has no name, so even SIGKILL leaves nothing behind."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("chiasm-features")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    page_bytes = 2 * _page_rows(spec) * spec.feature_width
    os.ftruncate(descriptor, max(2, size_bytes // page_bytes) * page_bytes)
    return descriptor


def map_arena(spec: ModelSpec, descriptor: int) -> Arena:
    memory = np.frombuffer(mmap.mmap(descriptor, 0), np.float16)
    return memory.reshape(-1, _page_rows(spec), spec.feature_width)


def _page_rows(spec: ModelSpec) -> int:
    return spec.vision.tiler.rows_per_tile if spec.vision else 64
