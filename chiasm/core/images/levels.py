"""Brings any kind of pixel to 8-bit RGB."""

from PIL import Image

# The ranges in which programs usually keep floating-point and 32-bit samples, besides 0 to 1.
_USUAL_PEAKS = (255, 65535)
# Values that fill less than this share of such a range are not meant for it.
_LEAST_SHARE = 1 / 16


def to_rgb(image: Image.Image) -> Image.Image:
    """Transparency is composited on white."""
    if image.mode.startswith("I"):
        image = from_unsigned(image, 16)
    if image.mode == "La":  # Pillow cannot convert it to RGBA in one step
        image = image.convert("LA")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def from_unsigned(image: Image.Image, bits: int) -> Image.Image:
    """Grey of up to 16 bits, scaled. Pillow would clip it at 255, and turn most of it white."""
    integers, scale = image.convert("I"), 255 / (2**bits - 1)
    grey = integers.point([min(255, round(level * scale)) for level in range(1 << 16)], "L")
    if (clear := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(integers.point([255 * (level != clear) for level in range(1 << 16)], "L"))
    return grey


def from_any_range(image: Image.Image, stored_type: str | None) -> Image.Image:
    """Grey whose type does not say which value is white. docs/media.md states the rule.

    `stored_type` is the NumPy type of the samples, where the image's mode misstates it.
    """
    import numpy as np  # slow to import, and reading a header does not need it

    samples = np.asarray(image)
    values = (samples.view(stored_type) if stored_type else samples).astype(np.float64)
    finite = np.isfinite(values)
    black = values.min(where=finite, initial=np.inf)
    white = values.max(where=finite, initial=-np.inf)
    usual = [peak for peak in _USUAL_PEAKS if peak * _LEAST_SHARE < white <= peak]
    if black >= 0 and (white <= 1 or usual):
        black, white = 0, usual[0] if usual else 1
    values -= black
    values *= 255 / (white - black or 1)
    return Image.fromarray(np.nan_to_num(values, copy=False).clip(0, 255).round().astype(np.uint8))
