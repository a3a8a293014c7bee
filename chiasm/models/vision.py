"""The description of a vision tower, and the shapes that it implies for its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from chiasm.models.tensors import Shape, shapes_by_name
from chiasm.models.tiling import Tiler
from chiasm.models.video import FrameSampler

Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]
Filter = Literal["bilinear", "bicubic", "lanczos"]

# Where tiles have any size, a picture's last page is part empty, so pages are small.
_NATIVE_PAGE_ROWS = 128


@dataclass(frozen=True)
class VisionSpec:
    """A pre-norm vision transformer, a merge of neighbouring patches, and a projector."""

    tiler: Tiler
    resize_filter: Filter
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # The side of every tile. None: a native-resolution tower, whose tiles have any size.
    tile_px: int | None
    patch_px: int
    hidden: int
    layers: int
    # The features are the output of this many layers.
    used_layers: int
    heads: int
    mlp: int
    rms_norm: bool
    norm_eps: float
    # None: the MLP is gated, with SiLU.
    activation: Activation | None
    # A square of `merge` patches a side becomes one feature row.
    merge: int
    tensors: Mapping[str, str]
    # None: the model reads no videos.
    frame_sampler: FrameSampler | None = None

    # For towers with fixed tiles.
    # Whether a tile's squares are listed column by column.
    by_column: bool = False
    # Whether the thumbnail is bicubic without antialiasing or rounding, unlike any of Pillow's.
    raw_thumbnail: bool = False

    # For native-resolution towers.
    # The video frames that one patch spans. A still picture is repeated to fill them.
    patch_frames: int = 1
    # The base of the 2D rotary embedding.
    rope_theta: float = 10_000.0
    # Entries in the square table of learned positions, which is interpolated to each tile's grid.
    positions: int = 0
    # These layers attend only within windows of `window_side` squares a side.
    windowed_layers: frozenset[int] = frozenset()
    window_side: int = 0
    # DeepStack: the layers whose output is also projected. A feature row holds the main features,
    # then those of each of these layers.
    deepstack: tuple[int, ...] = ()

    @property
    def square_px(self) -> int:
        """The side of the square of pixels that becomes one feature row."""
        return self.patch_px * self.merge

    @property
    def page_rows(self) -> int:
        """Feature rows in one page of the LLM service's buffer: one tile's, where that is fixed."""
        return _NATIVE_PAGE_ROWS if self.tile_px is None else (self.tile_px // self.square_px) ** 2


def vision_shapes(spec: VisionSpec, columns: int) -> dict[str, Shape]:
    """The tower's tensors by name. `columns` is the decoder's hidden size."""
    width, merged, px = spec.hidden, spec.hidden * spec.merge**2, spec.patch_px
    patches: Shape
    if spec.tile_px is None:
        patches, positions, inner = (width, 3, spec.patch_frames, px, px), spec.positions, merged
    else:
        positions = (spec.tile_px // px) ** 2 + ("class_token" in spec.tensors)
        patches, inner = (width, 3, px, px), columns
    norms = ("first_norm", "attention_norm", "q_norm", "k_norm", "mlp_norm", "final_norm")
    roles: dict[str, Shape] = {
        "patches": patches,
        "positions": (positions, width),
        **dict.fromkeys((*norms, "unused_norm"), (width,)),
        **dict.fromkeys(("class_token", "attention_scale", "mlp_scale"), (width,)),
        **dict.fromkeys(("q", "k", "v", "out"), (width, width)),
        "qkv": (3 * width, width),
        **dict.fromkeys(("gate", "up"), (spec.mlp, width)),
        "down": (width, spec.mlp),
        **dict.fromkeys(("projector_norm", "deepstack_norm", "line_end", "grid_end"), (merged,)),
        **dict.fromkeys(("projector_in", "deepstack_in"), (inner, merged)),
        **dict.fromkeys(("projector_out", "deepstack_out"), (columns, inner)),
    }
    # In the names of DeepStack's tensors, `{}` is the level and not the layer.
    levels = {role: name for role, name in spec.tensors.items() if role.startswith("deepstack_")}
    others = {role: name for role, name in spec.tensors.items() if role not in levels}
    return shapes_by_name(others, roles, spec.layers) | shapes_by_name(
        levels, roles, len(spec.deepstack)
    )
