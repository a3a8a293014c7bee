"""Pictures and messages to ask about."""

import base64
import io
import random

import numpy as np
from PIL import Image


def picture(seed, width=200, height=200):
    """Detail at several scales. A square one of this size is one InternVL tile."""
    rng = np.random.default_rng(seed)
    total = np.zeros((height, width, 3))
    for cell, weight in [(64, 0.6), (16, 0.3), (3, 0.1)]:
        coarse = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        total += weight * np.asarray(Image.fromarray(coarse).resize((width, height)))
    return Image.fromarray(total.astype(np.uint8))


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def image_part(image, **fields):
    data = image if isinstance(image, bytes) else file_of(image)
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*parts):
    """A message of strings, pictures, files and ready-made parts."""

    def convert(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return part if isinstance(part, dict) else image_part(part)

    return {"role": "user", "content": [convert(part) for part in parts]}


def words(seed, count):
    """Text of `count` tokens in the vocabulary of benchmarks/checkpoint.py."""
    rng = random.Random(seed)
    return "".join(" aa" + "".join(rng.choices("abcdefghijklmnop", k=2)) for _ in range(count))
