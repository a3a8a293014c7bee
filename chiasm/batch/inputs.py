"""Reads a job's inputs from a folder of pictures or a JSONL file, one at a time."""

import codecs
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chiasm.client.gateway import Json
from chiasm.core.errors import FatalError

Id = str | int

_PICTURE = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|gif|bmp|tiff?|avif|hei[cf]|hif)$", re.IGNORECASE
)
# What a line with a picture or a prompt may set for itself.
_SETTINGS = ("max_tokens", "temperature", "max_dynamic_patch", "response_format")
_ID_KEYS = ("custom_id", "id")
_NOT_TEXT = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Input:
    """`fields` has `messages`, or `images` and perhaps `prompt`, and then any settings."""

    id: Id
    fields: Json
    # Why it cannot be asked. `fields` is then empty.
    problem: str | None = None


class Folder:
    def __init__(self, path: Path, has_prompt: bool) -> None:
        if not has_prompt:
            raise FatalError("Say what to ask about each picture with --prompt.")
        self.folder = path
        self._skipped: set[str] = set()

    def __iter__(self) -> Iterator[Input]:
        yield from self._walk(self.folder, ())

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Input]:
        if (real := folder.resolve()) in above:  # a link that leads in a circle
            return
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            name = folder.relative_to(self.folder).as_posix()
            yield Input(f"{name}/", {}, f"Cannot list {folder}: {error.strerror}.")
            return
        for entry in entries:
            if entry.name.startswith("."):
                continue
            name = Path(entry).relative_to(self.folder).as_posix()
            if os.path.isdir(entry):
                yield from self._walk(Path(entry), (*above, real))
            elif _PICTURE.search(name):
                yield Input(name, {"images": [f"./{name}"]})  # so that ~ and data: are just names
            else:
                self._skipped.add(name)

    def left_out(self) -> str | None:
        if not self._skipped:
            return None
        return f"{len(self._skipped)} file(s) not named like pictures, such as {min(self._skipped)}"


class Lines:
    def __init__(self, path: Path, has_prompt: bool) -> None:
        self.folder = path.parent
        self._path = path
        self._has_prompt = has_prompt
        self._ignored: set[str] = set()

    def __iter__(self) -> Iterator[Input]:
        seen: dict[Id, int] = {}
        for count, (number, line) in enumerate(self._lines(), 1):
            name: Id = f"line {number}"
            try:
                record = _object_in(line)
                # Blank lines are not counted, so that they change no id.
                given = next((record.pop(key) for key in _ID_KEYS if key in record), count)
                if isinstance(given, bool) or not isinstance(given, Id):
                    raise ValueError("its id must be a string or an integer")
                if (first := seen.setdefault(given, number)) != number:
                    raise ValueError(f"line {first} has the id {given!r:.80} already")
                name = given
                found = Input(name, self._fields(record))
            except ValueError as error:
                while seen.setdefault(name, number) != number:
                    name = f"{name}+"
                found = Input(name, {}, f"Line {number}: {error}.")
            yield found

    def left_out(self) -> str | None:
        return f"the keys {', '.join(sorted(self._ignored)):.200}" if self._ignored else None

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            with self._path.open("rb") as raw:
                # Windows PowerShell's > writes UTF-16.
                wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            with self._path.open(
                encoding="utf-16" if wide else "utf-8", errors="surrogateescape"
            ) as file:
                for number, line in enumerate(file, 1):
                    # Files joined by cat have a BOM in the middle too.
                    if line := line.lstrip("\ufeff").strip():
                        yield number, line
        except (OSError, UnicodeError) as error:
            raise FatalError(f"Cannot read {self._path}: {error}.") from None

    def _fields(self, record: Json) -> Json:
        match record:
            case {"body": dict(body)}:  # OpenAI's batch format
                if record.get("url", "/v1/chat/completions") != "/v1/chat/completions":
                    raise ValueError("its url must be /v1/chat/completions")
                return _request(body)
            case {"messages": _}:
                return _request(record)
        if not record.keys() & {"image", "images", "prompt"}:
            raise ValueError("it has none of the keys image, images, prompt, messages and body")
        images = [*_list(record.pop("image", [])), *_list(record.pop("images", []))]
        if not all(isinstance(image, str) and image for image in images):
            raise ValueError("a picture must be given as a path or a URL")
        if "prompt" not in record and not (images and self._has_prompt):
            raise ValueError("it has no prompt, and " + ("no --prompt" if images else "no picture"))
        if not isinstance(record.get("prompt", ""), str):
            raise ValueError("its prompt must be a string")
        own = {key: record.pop(key) for key in ("prompt", *_SETTINGS) if key in record}
        self._ignored |= record.keys()
        return {"images": images} | own


def open_inputs(path: Path, *, has_prompt: bool) -> Folder | Lines:
    if path.is_dir():
        return Folder(path, has_prompt)
    if path.is_file():  # not a pipe, because it is read twice
        return Lines(path, has_prompt)
    raise FatalError(f"{path} is neither a folder nor a regular file.")


def _object_in(line: str) -> Json:
    """Without its nulls, which is how tables write an empty cell."""
    if not line.isascii() and _NOT_TEXT.search(line):
        raise ValueError("it is not UTF-8. Save the file as UTF-8")
    if line.startswith("["):
        raise ValueError("it begins a JSON array. Put one object on each line, as `jq -c .[]` does")
    try:
        record = json.loads(line, parse_float=_number, parse_constant=_number)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    return {key: value for key, value in record.items() if value is not None}


def _number(text: str) -> float | None:
    """Where a column of integers has gaps, pandas writes 12.0 and NaN."""
    if math.isinf(value := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return None if math.isnan(value) else int(value) if value.is_integer() else value


def _request(body: Json) -> Json:
    if not isinstance(body.get("messages"), list):
        raise ValueError("its messages must be a list")
    if stray := body.keys() & {"image", "images", "prompt"}:
        raise ValueError(f"it has both messages and {min(stray)}. Put that inside a message")
    unwanted = ("model", "stream", "stream_options")
    return {key: value for key, value in body.items() if key not in unwanted and value is not None}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
