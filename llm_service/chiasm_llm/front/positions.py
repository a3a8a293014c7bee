"""M-RoPE positions: each token has a time, a height and a width."""

from collections.abc import Sequence

import numpy as np

from chiasm.core.generation import Span

# The (time, height, width) in which an image's feature rows lie.
Grid = tuple[int, int, int]


def mrope_positions(spans: Sequence[Span], grids: Sequence[Grid]) -> tuple[bytes, int]:
    """As `Submit.mrope_positions` and `Submit.mrope_delta`, for spans of whole images.

    Text counts up on all three axes. A picture's rows take their places in its grid, counted from
    where the text left off, and the text goes on after the largest of them.
    """
    parts, done, delta = [], 0, 0
    for span, grid in zip(spans, grids, strict=True):
        parts.append(np.arange(done, span.position)[:, None].repeat(3, 1) + delta)
        parts.append(np.indices(grid).reshape(3, -1).T + span.position + delta)
        done, delta = span.position + span.length, delta + max(grid) - span.length
    return np.concatenate(parts).astype(np.int32).tobytes(), delta
