"""`chiasm export`: a job's output as a table, or as OpenAI's batch output."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from chiasm.batch import table_writers
from chiasm.batch.output import digest, why_unreadable
from chiasm.client.gateway import Json
from chiasm.core.errors import FatalError
from chiasm.options.client import ExportFormat

# The last columns of a table. One that no row fills is left out.
_RESULT_COLUMNS = (
    "text",
    "reasoning",
    "choices",
    "finish_reason",
    "prompt_tokens",
    "completion_tokens",
    "warning",
    "error_code",
    "error",
)
_FENCED = re.compile(r"\s*```(?:json)?\s*(.*?)```\s*", re.DOTALL | re.IGNORECASE)
# Deeper objects in an answer stay JSON text.
_MAX_DEPTH = 8


class _Rows:
    """The rows of an output file in the order of their ids. Only their offsets stay in memory."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        places, offset = [], 0
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line) if line.strip() else None
            except ValueError:
                if not line.endswith(b"\n"):  # a job is writing it, or was killed in doing so
                    break
                row = {}
            if row is not None:
                if problem := why_unreadable(row):
                    raise FatalError(f"Line {number} of {path} {problem}.")
                places.append((_natural_order(str(row["id"])), offset))
            offset += len(line)
        if not places:
            raise FatalError(f"{path} has no rows.")
        self._offsets = [offset for _, offset in sorted(places)]

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Json]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield json.loads(self._file.readline())


def export(source: Path, target: Path, kind: ExportFormat | None) -> int:
    """Returns the number of rows. `target` appears only once it is complete."""
    kind = kind or _format_of(target)
    draft = target.with_name(f".{target.name}.new")
    try:
        if target.exists() and (target.samefile(source) or not target.is_file()):
            raise FatalError(f"{target} must be a regular file other than the job's output.")
        with source.open("rb") as file:
            rows = _Rows(file, source)
            target.parent.mkdir(parents=True, exist_ok=True)
            if kind == ExportFormat.OPENAI:
                created = int(source.stat().st_mtime)
                with draft.open("w") as lines:
                    lines.writelines(json.dumps(_openai_line(r, created)) + "\n" for r in rows)
            else:
                table_writers.WRITERS[kind](draft, *_table(rows))
        draft.replace(target)
    except OSError as error:
        raise FatalError(f"Cannot export {source} to {target}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return len(rows)


def _format_of(target: Path) -> ExportFormat:
    if (suffix := target.suffix.lower()[1:]) not in table_writers.WRITERS:
        raise FatalError(f"Name {target} *.csv, *.tsv, *.xlsx or *.parquet, or give --format.")
    return ExportFormat(suffix)


def _table(rows: _Rows) -> tuple[dict[str, set[type]], Iterator[list[Any]]]:
    """The columns, each with the types of its values, and the rows' cells."""
    types: dict[tuple[str, str], set[type]] = defaultdict(set)
    for row in rows:
        for column, value in _cells(row).items():
            types[column] |= set() if value is None else {type(value)}
    columns = [("", "id")]
    columns += [column for group in ("input", "answer") for column in types if column[0] == group]
    columns += [("", name) for name in _RESULT_COLUMNS if types["", name]]
    titles: dict[str, set[type]] = {}
    for group, name in columns:
        title = name
        while group and (title in titles or title in _RESULT_COLUMNS):
            title = f"{group}.{title}"
        titles[title] = types[group, name]
    return titles, ([cells.get(column) for column in columns] for cells in map(_cells, rows))


def _cells(row: Json) -> dict[tuple[str, str], Any]:
    """By (group, name). The groups are the kept "input", the JSON "answer", and "" for the rest."""
    error = row.get("error") or {}
    own = {name: row.get(name) for name in _RESULT_COLUMNS}
    own |= {"id": str(row["id"]), "error_code": error.get("code"), "error": error.get("message")}
    cells = {("", name): value for name, value in own.items()}
    cells |= {("input", name): value for name, value in row.get("kept", {}).items()}
    cells |= {("answer", name): value for name, value in _flattened(_object_in(own["text"]))}
    return {column: _plain(value) for column, value in cells.items()}


def _object_in(text: str | None) -> Json:
    """Models that were not given a schema tend to wrap their JSON in a Markdown fence."""
    fenced = _FENCED.fullmatch(text or "")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(fenced[1] if fenced else text or ""), dict):
            return found
    return {}


def _flattened(fields: Json, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict) and value and len(path) < _MAX_DEPTH:
            yield from _flattened(value, (*path, name))
        else:
            yield ".".join((*path, name)), value


def _plain(value: Any) -> Any:
    """None, a boolean, a number that a spreadsheet keeps exactly, or valid Unicode text."""
    if value is None or (isinstance(value, int | float) and abs(value) < 10**15):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return table_writers.valid_unicode(text)


def _openai_line(row: Json, created: int) -> Json:
    name = digest([row["id"], row["input_digest"]])
    line = {"id": f"batch_req_{name}", "custom_id": str(row["id"]), "response": None, "error": None}
    if "error" in row:
        return line | {"error": row["error"]}
    message = {"role": "assistant", "content": row["text"]}
    if "reasoning" in row:
        message["reasoning_content"] = row["reasoning"]
    only = {"index": 0, "message": message, "logprobs": None, "finish_reason": row["finish_reason"]}
    usage = {key: row[key] for key in ("prompt_tokens", "completion_tokens")}
    body = {
        "id": f"chatcmpl-{name}",
        "object": "chat.completion",
        "created": created,
        "model": row["model"],
        "choices": row.get("choices", [only]),
        "usage": usage | {"total_tokens": sum(usage.values())},
    }
    return line | {"response": {"status_code": 200, "request_id": name, "body": body}}


def _natural_order(name: str) -> str:
    """So that 2.jpg comes before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
