"""A JSONL file as a job's input."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from chiasm.batch.inputs import UNDECODED, Columns, Id, Input
from chiasm.batch.sheets import open_text
from chiasm.client.gateway import Json
from chiasm.client.messages import with_pictures
from chiasm.core.errors import FatalError

# What a line with a picture or a prompt may set for itself.
_OWN_KEYS = ("prompt", "max_tokens", "temperature", "max_dynamic_patch", "response_format")
_ID_KEYS = ("custom_id", "id")
_PICTURE_KEYS = ("image", "images")
# Read only without the keys above, beside which they tend to say where a picture came from.
_FALLBACK_PICTURE_KEYS = ("image_path", "image_url")


class Lines:
    """A `Source` with one input for each line: pictures and a prompt, or a whole request."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self.folder = path.parent
        self._path = path
        self._columns = columns
        self._ignored: set[str] = set()
        self._unfilled: set[str] = set()
        self._never_seen = {columns.image, columns.id, *columns.keep} - {None}

    def __iter__(self) -> Iterator[Input]:
        seen: dict[Id, int] = {}
        id_keys = (self._columns.id,) if self._columns.id else _ID_KEYS
        for count, (number, line) in enumerate(self._lines(), 1):
            name: Id = f"line {number}"
            written: Json = {}
            try:
                written = _object_in(line)
                self._never_seen -= written.keys()
                # A null counts as absent, since that is how tables write an empty cell.
                record = {key: value for key, value in written.items() if value is not None}
                # Blank lines are not counted, so that they change no id.
                given = next((record.pop(key) for key in id_keys if key in record), count)
                if isinstance(given, bool) or not isinstance(given, Id):
                    raise ValueError("its id must be a string or an integer")
                if (first := seen.setdefault(given, number)) != number:
                    raise ValueError(f"line {first} has the id {given!r:.80} already")
                name = given
                found = self._input(name, record, written)
            except ValueError as error:
                while seen.setdefault(name, number) != number:
                    name = f"{name}+"
                found = Input(name, {}, f"Line {number}: {error}.")
            kept = {key: written.get(key) for key in self._columns.keep} or None
            yield replace(found, kept=kept, earlier_fields=_as_first_release(written, found))
        if missing := sorted(map(str, self._never_seen)):
            raise FatalError(f"No line of {self._path} has the key {missing[0]!r}.")

    def warnings(self) -> Iterator[str]:
        if ignored := self._ignored - {*self._columns.keep, *self._columns.placeholders()}:
            yield f"Ignoring the keys {', '.join(sorted(ignored)):.200}."
        for key in sorted(self._unfilled):
            yield f"{{{key}}} in --prompt stays text for the lines that have no such key."

    def _lines(self) -> Iterator[tuple[int, str]]:
        with open_text(self._path) as file:
            for number, line in enumerate(file, 1):
                # Files joined by cat have a BOM in the middle too.
                if line := line.lstrip("\ufeff").strip():
                    yield number, line

    def _input(self, name: Id, record: Json, written: Json) -> Input:
        if isinstance(body := record.get("body"), dict):  # OpenAI's batch format
            if record.get("url", "/v1/chat/completions") != "/v1/chat/completions":
                raise ValueError("its url must be /v1/chat/completions")
            return Input(name, _request(body))
        keys = self._picture_keys(record)
        pictures = [_picture(item) for key in keys for item in _list(record.pop(key, []))]
        warning = None
        if not pictures and (empty := written.keys() & {*keys, *_FALLBACK_PICTURE_KEYS}):
            warning = f"It was answered without a picture, because its {min(empty)} is empty."
        elif not pictures and self._columns.image:
            warning = f"It was answered without a picture, because it has no {keys[0]}."
        if "messages" not in record:
            if not written.keys() & {*keys, "prompt"} and not self._fills_prompt(written):
                raise ValueError("it has none of the keys image, images, prompt, messages and body")
            fields = {"images": pictures} | self._prompt_and_settings(record, written, pictures)
            return Input(name, fields, warning=warning)
        fields = _request(record)
        if pictures:
            fields["messages"] = with_pictures(fields["messages"], pictures)
            if fields["messages"][-1].get("role") == "assistant":
                warning = "Its messages end with an answer, which the model saw before it replied."
        return Input(name, fields, warning=warning)

    def _picture_keys(self, record: Json) -> tuple[str, ...]:
        if self._columns.image:
            return (self._columns.image,)
        if "messages" in record or any(record.get(key) for key in _PICTURE_KEYS):
            return _PICTURE_KEYS
        fallback = [key for key in _FALLBACK_PICTURE_KEYS if key in record]
        return (*_PICTURE_KEYS, *fallback[:1])

    def _fills_prompt(self, written: Json) -> bool:
        return any(key in written for key in self._columns.placeholders())

    def _prompt_and_settings(self, record: Json, written: Json, pictures: list[str]) -> Json:
        if not isinstance(record.get("prompt", ""), str):
            raise ValueError("its prompt must be a string")
        own = {key: record.pop(key) for key in _OWN_KEYS if key in record}
        # Data sets often have a column of this name, so only OpenAI's object counts.
        if isinstance(guess := record.get("prediction"), dict) and guess.get("type") == "content":
            own["prediction"] = record.pop("prediction")
        self._ignored |= record.keys()
        placeholders = self._columns.placeholders()
        if "prompt" in own and "prompt" not in placeholders:
            return own
        self._unfilled |= {key for key in placeholders if key.isidentifier() and key not in written}
        if self._fills_prompt(written):
            return own | {"prompt": self._columns.fill(lambda key: _as_text(written, key))}
        if not pictures or self._columns.prompt is None:
            lacking = "no --prompt" if pictures else "no picture"
            raise ValueError(f"it has no prompt, and {lacking}")
        return own


def _as_first_release(written: Json, found: Input) -> Json | None:
    """Release 0.1.0 read neither image_path nor image_url, and filled no {key} into --prompt."""
    if written.get("messages") is not None or isinstance(written.get("body"), dict):
        return None
    record = {key: value for key, value in written.items() if value is not None}
    fields = {"images": [item for key in _PICTURE_KEYS for item in _list(record.get(key, []))]}
    fields |= {key: record[key] for key in _OWN_KEYS if key in record}
    return fields if (fields["images"] or "prompt" in fields) and fields != found.fields else None


def _object_in(line: str) -> Json:
    if not line.isascii() and UNDECODED.search(line):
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
    return record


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


def _picture(item: Any) -> str:
    match item:
        case str(place) | {"url": str(place)} | {"path": str(place)} if place:
            return place
    raise ValueError("a picture must be given as a path or a URL")


def _as_text(record: Json, key: str) -> str | None:
    if key not in record:
        return None
    if record[key] is None or isinstance(record[key], str):
        return record[key] or ""
    return json.dumps(record[key], ensure_ascii=False)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
