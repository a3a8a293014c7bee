"""Builds OpenAI messages, and puts the pictures that they name into them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pybase64

from chiasm.client.pictures import is_data_url, read_picture


def user_message(text: str, pictures: Sequence[Any]) -> dict[str, Any]:
    """Pictures go before the text, as in training. `inline` reads them later."""
    parts = [{"type": "image_url", "image_url": {"url": picture}} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def with_system(messages: list[Any], text: str | None) -> list[Any]:
    """Messages that have a system message keep their own."""
    roles = [message.get("role") for message in messages if isinstance(message, dict)]
    if text is None or "system" in roles or "developer" in roles:
        return messages
    return [{"role": "system", "content": text}, *messages]


def inline(messages: list[Any], folder: Path = Path()) -> list[Any]:
    """A copy in which every picture is a data URL. What is malformed is left to the gateway."""
    return [
        message | {"content": [_inline_part(part, folder) for part in message["content"]]}
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _inline_part(part: Any, folder: Path) -> Any:
    match part:
        case {"type": "image_url", "image_url": dict(given)}:
            settings = dict(given)
            picture = settings.pop("url", None)
        case {"type": "image_data", "image_data": dict(given)}:  # LMDeploy's, for a PIL image
            settings = dict(given)
            picture = settings.pop("data", None)
        case {"type": "image_url", "image_url": picture}:
            settings = {}
        case _:
            return part
    if not is_data_url(picture):
        data = read_picture(picture, folder)
        picture = "data:application/octet-stream;base64," + pybase64.b64encode_as_string(data)
    return {"type": "image_url", "image_url": {"url": picture, **settings}}
