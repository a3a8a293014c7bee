"""`load_image`, where LMDeploy has it."""

from PIL import Image

from chiasm.client.pictures import Picture, read_picture
from chiasm.core import images
from chiasm.core.errors import ChiasmError

__all__ = ["load_image"]


def load_image(image_url: Picture) -> Image.Image:
    """Reads a path, an http(s) or data URL, or a file's bytes, as the encoder would see it.

    That is upright, in RGB, and with transparency on white. Raises `OSError` if it cannot.
    """
    if isinstance(image_url, Image.Image):
        return image_url
    try:
        data = read_picture(image_url)
    except ChiasmError as error:
        raise OSError(error.message) from None
    try:
        return images.decode(data)
    except ChiasmError as error:
        name = "the picture" if isinstance(image_url, bytes) else image_url
        raise OSError(f"Cannot use {name!s:.200}: {error}") from None
