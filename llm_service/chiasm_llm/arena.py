"""The shared memory in which the front leaves feature rows for rank 0."""

import ctypes
import mmap
import os

import numpy as np
import numpy.typing as npt

from chiasm.models import ModelSpec

# float16 [pages, rows of a page, columns]. The scheduler says who may write each page.
Arena = npt.NDArray[np.float16]

# A request may hold half of the arena, so the largest picture, of 16,384 rows, takes one call.
_DEFAULT_ROWS = 32_768
# A model without a vision tower gets only rows that its clients made.
_TEXT_PAGE_ROWS = 64
_MFD_CLOEXEC = 1


def create_arena(spec: ModelSpec, size_mib: int | None) -> int:
    """Returns a descriptor. The memory has no name, so even SIGKILL leaves nothing behind."""
    row_bytes, page_rows = 2 * spec.feature_width, _page_rows(spec)
    rows = _DEFAULT_ROWS if size_mib is None else (size_mib << 20) // row_bytes
    # conda-forge's Python is built without os.memfd_create.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"chiasm-features", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "Cannot create the feature buffer")
    os.ftruncate(descriptor, max(2, rows // page_rows) * page_rows * row_bytes)
    return descriptor


def map_arena(spec: ModelSpec, descriptor: int) -> Arena:
    memory = np.frombuffer(mmap.mmap(descriptor, 0), np.float16)
    return memory.reshape(-1, _page_rows(spec), spec.feature_width)


def _page_rows(spec: ModelSpec) -> int:
    return spec.vision.page_rows if spec.vision else _TEXT_PAGE_ROWS
