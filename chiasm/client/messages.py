"""Builds OpenAI messages, and puts the pictures that they name into them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pybase64

from chiasm.client.pictures import is_data_url, read_picture

_TAG = "<image>"


def user_message(text: str, pictures: Sequence[Any]) -> dict[str, Any]:
    """Pictures go before the text, as in training. `inline` reads them later."""
    return {
        "role": "user",
        "content": [*map(_picture_part, pictures), {"type": "text", "text": text}],
    }


def with_pictures(messages: list[Any], pictures: Sequence[Any]) -> list[Any]:
    """Puts pictures where a fine-tuning set marks them: at `<image>`, or at {"type": "image"}.

    Without marks, they go before the first user message's text. Raises `ValueError` on a mismatch.
    """
    if not all(isinstance(message, dict) for message in messages):
        raise ValueError("each of its messages must be an object")
    asking = [n for n, message in enumerate(messages) if message.get("role") == "user"]
    if not asking:
        raise ValueError("it has pictures, but no user message to put them in")
    contents = {n: _parts_of(messages[n].get("content")) for n in asking}
    marks = sum(_count_marks(part) for parts in contents.values() for part in parts)
    if not marks:
        contents[asking[0]][:0] = [{"type": "image"}] * len(pictures)
    elif marks != len(pictures):
        raise ValueError(f"its messages mark {marks} picture(s), but it lists {len(pictures)}")
    waiting, placed = iter(pictures), list(messages)
    for n, parts in contents.items():
        content = []
        for part in parts:
            content += [_picture_part(next(waiting)) for _ in range(_count_marks(part))]
            match part:
                case {"type": "image"}:
                    pass
                case {"type": "text", "text": str(text)}:
                    # The gateway moves a message's pictures to these tokens.
                    content.append({"type": "text", "text": text.replace(_TAG, "<IMAGE_TOKEN>")})
                case _:
                    content.append(part)
        placed[n] = messages[n] | {"content": content}
    return placed


def with_system(messages: list[Any], text: str | None) -> list[Any]:
    """Puts a system message first, unless the messages have their own."""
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


def _picture_part(picture: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": picture}}


def _parts_of(content: Any) -> list[Any]:
    return list(content) if isinstance(content, list) else [{"type": "text", "text": content}]


def _count_marks(part: Any) -> int:
    match part:
        case {"type": "image"}:
            return 1
        case {"type": "text", "text": str(text)}:
            return text.count(_TAG)
    return 0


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
