"""The sizes of an encoder's batches on a GPU, and the memory that follows from them."""

import math

from chiasm.models import ModelSpec, VisionSpec
from chiasm.models.tiling import MAX_RESIZED_PIXELS
from chiasm.models.vision import vision_shapes

# A process's CUDA context, with its libraries.
PROCESS_BYTES = 1 << 30
# The largest batch, in fixed tiles or in feature rows of native-resolution tiles. Larger batches
# are hardly faster per patch, and their first rows would reach prefill later.
BATCH_TILES = 8
BATCH_ROWS = 2048
# A tile of more feature rows (about 4 megapixels) goes through each layer in chunks of this many.
# That bounds its activations, and lets other batches run in between.
CHUNK_ROWS = 4096
# Pictures on the device before the tower reads them: the largest source, its two resizes, and the
# tiles that wait for a batch.
PICTURE_BYTES = 640 << 20


def encoder_bytes(spec: ModelSpec, itemsize: int = 2) -> int:
    """An estimate of one encoder's peak, weights included. Zero for a text-only model."""
    if (vision := spec.vision) is None:
        return 0
    parameters = sum(map(math.prod, vision_shapes(vision, spec.decoder.hidden).values()))
    rows = BATCH_ROWS if vision.tile_px is None else BATCH_TILES * vision.page_rows
    # Once for the CUDA graphs' memory pool, and once for the runs that come before the capture.
    batches = 2 * _activation_bytes(vision, rows, itemsize)
    return parameters * itemsize + batches + workspace_bytes(spec, itemsize) + PROCESS_BYTES


def workspace_bytes(spec: ModelSpec, itemsize: int) -> int:
    """What a native-resolution tower needs outside its graphs, at worst. Zero for other towers.

    That is the largest tile, between whose steps a tile of one whole chunk runs.
    """
    vision = spec.vision
    if vision is None or vision.tile_px is not None:
        return 0
    rows = MAX_RESIZED_PIXELS // vision.square_px**2
    # A patch keeps its fp32 residual and rotary angles, a pending update, and its q, k and v.
    patch_bytes = vision.hidden * (4 + 4 * itemsize) + 4 * vision.hidden // vision.heads
    row_bytes = vision.merge**2 * patch_bytes + spec.feature_width * itemsize
    # Features of the graphs' output buffer, and of two launched batches in two dtypes.
    outputs = (BATCH_ROWS * itemsize + 2 * CHUNK_ROWS * (itemsize + 2)) * spec.feature_width
    chunk = _activation_bytes(vision, CHUNK_ROWS, itemsize)
    return rows * row_bytes + chunk + outputs + PICTURE_BYTES


def _activation_bytes(vision: VisionSpec, rows: int, itemsize: int) -> int:
    """The peak within one layer, for this many feature rows."""
    mlp = vision.mlp * (2 if vision.activation else 3)
    return rows * vision.merge**2 * (mlp * itemsize + vision.hidden * (8 + 6 * itemsize))
