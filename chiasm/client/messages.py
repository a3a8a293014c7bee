"""Builds OpenAI messages, and puts the pictures, documents and videos that they name into them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pybase64

from chiasm.client.pictures import is_data_url, read_picture
from chiasm.core.media import kind_of
from chiasm.options.client import Reading

_TAG = "<image>"
_AS_THE_SERVER_DOES = Reading()
# Where each kind of part has its file. image_data is LMDeploy's, for a PIL image.
_SOURCE_KEYS = {"image_url": "url", "image_data": "data", "video_url": "url", "file": "file_data"}
_PICTURE_URL = re.compile("data:image/(?!tif)", re.IGNORECASE)
_FILE_SETTINGS = {"filename", "pages", "dpi"}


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


def inline(
    messages: list[Any], folder: Path = Path(), reading: Reading = _AS_THE_SERVER_DOES
) -> list[Any]:
    """A copy in which every file is a data URL. What is malformed is left to the gateway."""
    return [
        message | {"content": [_inline_part(part, folder, reading) for part in message["content"]]}
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def part_of(
    data: bytes,
    source: object,
    reading: Reading,
    settings: Mapping[str, Any] | None = None,
    *,
    video: bool = False,
) -> dict[str, Any]:
    """The part that fits a file's content. `video` makes an animated GIF one too."""
    kind, own = "video" if video else kind_of(data), dict(settings or {})
    url = "data:application/octet-stream;base64," + pybase64.b64encode_as_string(data)
    if kind == "video":
        return {"type": "video_url", "video_url": {"url": url} | reading.of_video() | own}
    # Only image_url takes a picture's settings, and only a file part has a name for errors to give.
    if kind == "document" and own.keys() <= _FILE_SETTINGS:
        if isinstance(source, str | os.PathLike) and not is_data_url(source):
            name = os.fspath(source).partition("?")[0].rpartition("/")[2]
            own = {"filename": name.encode(errors="replace").decode()} | own
        return {"type": "file", "file": {"file_data": url} | reading.of_document() | own}
    own.pop("filename", None)
    defaults = reading.of_document() if kind == "document" else {}
    return {"type": "image_url", "image_url": {"url": url} | defaults | own}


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


def _inline_part(part: Any, folder: Path, reading: Reading) -> Any:
    match part:
        case {"type": str(kind)} if kind in _SOURCE_KEYS and kind in part:
            given = part[kind]
        case _:
            return part
    settings = dict(given) if isinstance(given, dict) else {_SOURCE_KEYS[kind]: given}
    source = settings.pop(_SOURCE_KEYS[kind], None)
    if kind == "file" and (source is None or _is_bare_base64(source)):
        return part
    if kind == "image_url" and isinstance(source, str) and _PICTURE_URL.match(source):
        return {"type": kind, kind: {"url": source, **settings}}
    data = read_picture(source, folder)
    return part_of(data, source, reading, settings, video=kind == "video_url")


def _is_bare_base64(source: object) -> bool:
    """OpenAI's file_data may be that. No path or URL of a real file is so long without a dot."""
    return isinstance(source, str) and len(source) > 255 and "." not in source and ":" not in source
