"""Decodes the commonest file, an upright colour JPEG, straight into pinned memory, top first.

Pillow's public API can do neither, so this uses its private decoder. Starting the tower on the top
row of tiles cuts a lone request's first token from 84.6 to 78.0 ms (InternVL's 8B shape, an H200).
"""

from bisect import bisect_left

import numpy as np
import numpy.typing as npt
from PIL import Image

# The decoder is fed at least one of this many parts of the file at a time.
_PARTS = 64
# What Pillow writes into a pixel's fourth byte.
_WRITTEN = 255


class JpegDecoder:
    """An incremental JPEG decoder. It gives the same pixels as `images.decode`."""

    def __init__(self, data: bytes, pixels: npt.NDArray[np.uint8]) -> None:
        """`pixels` is [height, width, 4]: red, green, blue, and a byte of padding."""
        height, width, _ = pixels.shape
        self._data, self._read = memoryview(data), 0
        self.ended = self._failed = False
        # Pillow does not say how far it has come, but it sets the padding of each row it writes.
        self._marks = pixels[:, -1, 3]
        self._marks[:] = 0
        picture = Image.frombuffer("RGBX", (width, height), pixels, "raw", "RGBX", 0, 1)
        try:
            self._decoder = Image._getdecoder("RGB", "jpeg", ("RGB", ""))
            self._decoder.setimage(picture.im, (0, 0, width, height))
        except (AttributeError, TypeError, ValueError):  # Pillow does not promise to keep these
            self.ended = self._failed = True

    def decode_top(self, rows: int) -> bool:
        """Decodes at least this many rows of pixels. False if the file is broken before that."""
        stop, part = self._read, len(self._data) // _PARTS + 1
        while not self.ended and (missing := rows - self._rows_written()) > 0:
            # libjpeg is slower near the end of each feed, so the first ones are long.
            stop += max(part, len(self._data) * missing // (2 * len(self._marks)))
            self._feed(stop)
        return not self._failed and bool(self._marks[rows - 1] == _WRITTEN)

    def decode_rest(self) -> bool:
        """False if it fails, in which case the caller should try `images.decode`."""
        if not self.ended:
            self._feed(len(self._data))
        return self.decode_top(len(self._marks))

    def _rows_written(self) -> int:
        return bisect_left(self._marks, True, key=lambda mark: mark != _WRITTEN)

    def _feed(self, stop: int) -> None:
        used, status = self._decoder.decode(self._data[self._read : stop])
        self._read += max(0, used)
        self.ended = used < 0 or stop >= len(self._data)
        self._failed = self.ended and (used >= 0 or status < 0)
