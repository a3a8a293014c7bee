"""The description of a vision tower, and the shapes that it implies for its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from chiasm.models.tensors import Shape, shapes_by_name
from chiasm.models.tiling import Tiler

Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]
Filter = Literal["bilinear", "bicubic", "lanczos"]


@dataclass(frozen=True)
class VisionSpec:
    """A pre-norm vision transformer, a merge of neighbouring patches, and a projector."""

    tiler: Tiler
    resize_filter: Filter
    mean: tuple[float, ...]
    std: tuple[float, ...]
    tile_px: int
    patch_px: int
    hidden: int
    layers: int
    # The features are the output of this many layers.
    used_layers: int
    heads: int
    mlp: int
    rms_norm: bool
    norm_eps: float
    activation: Activation
    # A square of `merge` patches a side becomes one feature row.
    merge: int
    tensors: Mapping[str, str]
    # Whether a tile's squares are listed column by column.
    by_column: bool = False
    # Whether the thumbnail is bicubic without antialiasing or rounding, unlike any of Pillow's.
    raw_thumbnail: bool = False
    # DeepStack: the layers whose output is also projected. A feature row holds the main features,
    # then those of each of these layers.
    deepstack: tuple[int, ...] = ()

    @property
    def page_rows(self) -> int:
        """Feature rows in one page of the LLM service's buffer: one tile's, where that is fixed."""
        return self.tiler.rows_per_tile


def vision_shapes(spec: VisionSpec, columns: int) -> dict[str, Shape]:
    """`columns` is the width of a feature row."""
    width, merged = spec.hidden, spec.hidden * spec.merge**2
    tokens = (spec.tile_px // spec.patch_px) ** 2 + ("class_token" in spec.tensors)
    norms = ("first_norm", "attention_norm", "q_norm", "k_norm", "mlp_norm", "final_norm")
    roles: dict[str, Shape] = {
        "patches": (width, 3, spec.patch_px, spec.patch_px),
        "positions": (tokens, width),
        **dict.fromkeys((*norms, "unused_norm"), (width,)),
        **dict.fromkeys(("class_token", "attention_scale", "mlp_scale"), (width,)),
        **dict.fromkeys(("q", "k", "v", "out"), (width, width)),
        "qkv": (3 * width, width),
        "up": (spec.mlp, width),
        "down": (width, spec.mlp),
        **dict.fromkeys(("projector_norm", "line_end", "grid_end"), (merged,)),
        "projector_in": (columns, merged),
        "projector_out": (columns, columns),
    }
    return shapes_by_name(spec.tensors, roles, spec.layers)
