"""How large the model sees a picture: the settings that say so, and which of them wins."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from chiasm.core.errors import invalid
from chiasm.core.generation import ImageLimits
from chiasm.core.limits import MAX_TILES
from chiasm.core.media.limits import MAX_FPS, MAX_FRAMES
from chiasm_gateway.validation import Fields, FrozenFields

MaxTiles = Annotated[int, Field(ge=1, le=MAX_TILES)]
Pixels = Annotated[int, Field(ge=1, lt=2**32)]
Fps = Annotated[float, Field(gt=0, le=MAX_FPS)]
MaxFrames = Annotated[int, Field(ge=1, le=MAX_FRAMES)]
Detail = Literal["auto", "low", "medium", "high", "original"]

FRAME_SETTINGS = frozenset({"fps", "max_frames"})
# 0 is the checkpoint's own limit.
_DETAILS = {
    "low": {"max_tiles": 6, "max_pixels": 512 * 512},
    "medium": {"max_tiles": 12, "max_pixels": 1024 * 1024},
    "high": {"max_tiles": 24, "max_pixels": 2048 * 2048},
    "original": {"max_tiles": 24, "max_pixels": 0},
}


class SizeSetting(NamedTuple):
    """One field of a request that bears on a picture's size, or on a video's frames."""

    # As the client wrote it, to report it if it does not apply to the model.
    field: str
    # Values by the field of `ImageLimits`, or of FRAME_SETTINGS, that they set.
    limits: dict[str, Any]
    # Whether it is a server option.
    is_default: bool = False


class PixelRange(FrozenFields):
    """The pixel limits as transformers' Qwen processors name them. Both are areas."""

    shortest_edge: Pixels | None = None
    longest_edge: Pixels | None = None


class ProcessorOptions(FrozenFields):
    """`mm_processor_kwargs`: the names by which the models' own processors know these settings."""

    max_dynamic_patch: MaxTiles | None = Field(
        default=None, description="The most tiles for each image."
    )
    max_patches: MaxTiles | None = Field(default=None, description="The same.")
    max_num: MaxTiles | None = Field(default=None, description="The same.")
    crop_to_patches: bool | None = Field(default=None, description="false means one tile.")
    dynamic_image_size: bool | None = Field(default=None, description="The same.")
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    size: PixelRange = PixelRange()
    fps: Fps | None = Field(default=None, description="For each video.")
    max_frames: MaxFrames | None = Field(default=None, description="For each video.")

    def sizing(self) -> list[SizeSetting]:
        settings = []
        for name in ("crop_to_patches", "dynamic_image_size"):
            if (tiled := getattr(self, name)) is not None:
                # true is what tiling models do anyway.
                limits = {"tiled": 1} if tiled else {"max_tiles": 1}
                settings.append(SizeSetting(f"mm_processor_kwargs.{name}", limits))
        for name, limit, value in [
            ("max_dynamic_patch", "max_tiles", self.max_dynamic_patch),
            ("max_patches", "max_tiles", self.max_patches),
            ("max_num", "max_tiles", self.max_num),
            ("min_pixels", "min_pixels", self.min_pixels),
            ("max_pixels", "max_pixels", self.max_pixels),
            ("size.shortest_edge", "min_pixels", self.size.shortest_edge),
            ("size.longest_edge", "max_pixels", self.size.longest_edge),
            ("fps", "fps", self.fps),
            ("max_frames", "max_frames", self.max_frames),
        ]:
            if value:
                settings.append(SizeSetting(f"mm_processor_kwargs.{name}", {limit: value}))
        return settings


class ImageSize(Fields):
    """The settings that an image or a whole request may have."""

    max_dynamic_patch: MaxTiles | None = Field(
        default=None, description="The most tiles for an image."
    )
    min_pixels: Pixels | None = Field(
        default=None, description="For Qwen: the least area of an image."
    )
    max_pixels: Pixels | None = Field(
        default=None, description="For Qwen: the most area of an image."
    )

    def sizing(self, prefix: str) -> list[SizeSetting]:
        """`prefix` is the path of these fields in the request."""
        given = [
            ("max_dynamic_patch", "max_tiles", self.max_dynamic_patch),
            ("min_pixels", "min_pixels", self.min_pixels),
            ("max_pixels", "max_pixels", self.max_pixels),
        ]
        return [SizeSetting(prefix + name, {limit: value}) for name, limit, value in given if value]


def detail_sizing(field: str, detail: Detail) -> list[SizeSetting]:
    return [] if detail == "auto" else [SizeSetting(field, _DETAILS[detail])]


def inapplicable(settings: Iterable[SizeSetting], applicable: frozenset[str]) -> list[str]:
    """The fields that a model cannot honour. `applicable` has the settings that it reads."""
    known = applicable | {"tiled"} if "max_tiles" in applicable else applicable
    return [setting.field for setting in settings if known.isdisjoint(setting.limits)]


def first_value(settings: Iterable[SizeSetting], name: str) -> Any:
    return next((setting.limits[name] for setting in settings if name in setting.limits), None)


def resolve(settings: Iterable[SizeSetting], applicable: frozenset[str]) -> ImageLimits:
    """Each limit takes its value from the first setting that has one."""
    limits: dict[str, int] = {}
    sources: dict[str, SizeSetting] = {}
    for setting in settings:
        for limit in (applicable & setting.limits.keys()) - limits.keys() - FRAME_SETTINGS:
            limits[limit], sources[limit] = setting.limits[limit], setting
    resolved = ImageLimits(**limits)
    if not resolved.min_pixels > resolved.max_pixels > 0:
        return resolved
    least, most = sources["min_pixels"], sources["max_pixels"]
    if least.is_default and not most.is_default:  # a client may always ask for less
        return ImageLimits(**limits | {"min_pixels": resolved.max_pixels})
    raise invalid(
        f"{least.field} asks for at least {resolved.min_pixels} pixels, and "
        f"{most.field} for at most {resolved.max_pixels}.",
        least.field,
    )
