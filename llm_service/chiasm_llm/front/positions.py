"""M-RoPE positions: each token has a time, a height and a width."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from chiasm.core.generation import Span

# The (time, height, width) in which an image's feature rows lie.
Grid = tuple[int, int, int]


def mrope_positions(
    spans: Sequence[Span], grids: Sequence[Grid], times: Sequence[int | None] = ()
) -> tuple[bytes, int]:
    """As `Submit.mrope_positions` and `Submit.mrope_delta`, for spans of whole images.

    Text counts up on all three axes. A picture's rows take their places in its grid, counted from
    where the text left off, and the text goes on after the largest of them.

    A span with an entry in `times` is a later temporal patch of the span before. It shares that
    span's origin, and lies so far from it in time.
    """
    parts, done, following, origin = [], 0, 0, 0
    for span, grid, time in zip_longest(spans, grids, times):
        parts.append(np.arange(span.position - done)[:, None].repeat(3, 1) + following)
        following += span.position - done
        if time is None:
            origin, time = following, 0
        parts.append(np.indices(grid).reshape(3, -1).T + np.array([time, 0, 0]) + origin)
        done, following = span.position + span.length, max(following, int(parts[-1].max()) + 1)
    return np.concatenate(parts).astype(np.int32).tobytes(), following - done
