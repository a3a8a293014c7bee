"""Encodes one fixed picture again and again, to notice a device that has gone wrong."""

import asyncio
import io

import numpy as np
from PIL import Image

from chiasm.core.errors import ChiasmError, FatalError
from chiasm.core.generation import ImageLimits
from chiasm_encoder.encoder import Encoder
from chiasm_encoder.runner import Rows

# One small tile, for every family.
_LIMITS = ImageLimits(max_tiles=1, min_pixels=1, max_pixels=128 * 128)
# The median relative change of a feature row that rounding in another batch cannot explain. In
# SmolVLM's tower, noise of one bfloat16 rounding in the patches grows to 0.01, and with FP8 to
# 0.08.
_TOLERANCE = {"float32": 0.005, "float16": 0.03, "bfloat16": 0.2, "fp8": 0.5}


async def watch_for_drift(encoder: Encoder, precision: str, interval_s: float) -> None:
    """Raises when two runs in a row differ from the first: decoding, resizing and the tower."""
    source = await encoder.open(_picture(), _LIMITS)
    try:
        baseline = await encoder.encode_afresh(source)
    except ChiasmError as error:
        raise FatalError(f"The encoder failed its self-test: {error}") from None

    async def drift() -> str | None:
        try:
            change = _change(baseline, await encoder.encode_afresh(source))
        except ChiasmError as error:
            return str(error).rstrip(".")
        return f"they moved by {change:.0%}" if change > _TOLERANCE[precision] else None

    while True:
        await asyncio.sleep(interval_s)
        if await drift() and (how := await drift()):
            raise FatalError(
                f"The canary picture no longer gives the features it gave at start-up: {how}. "
                "This encoder's device or memory cannot be trusted."
            )


def _picture() -> bytes:
    levels = np.random.default_rng(0).integers(64, 192, (15, 20, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(levels).resize((160, 120)).save(file, "JPEG")
    return file.getvalue()


def _change(before: Rows, now: Rows) -> float:
    before, now = before.astype(np.float64), now.astype(np.float64)
    sizes = np.linalg.norm(before, axis=1).clip(min=np.finfo(np.float16).tiny)
    return float(np.median(np.linalg.norm(now - before, axis=1) / sizes))
