"""A table as a job's input: finds its header, and turns each row below it into an input."""

import contextlib
import datetime
import itertools
import json
import math
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from chiasm.batch.inputs import UNDECODED, Columns, Id, Input
from chiasm.batch.sheets import Reader, Row, Sheet
from chiasm.core.errors import FatalError

_PICTURE_COLUMNS = ("image", "images", "image_path", "image_url")
# A title, notes and empty rows may stand above the header.
_HEADER_WITHIN_ROWS = 50


class Table:
    """A `Source` with one input for each row. Column names match in any letter case."""

    def __init__(self, path: Path, read_sheets: Reader, columns: Columns) -> None:
        self.folder = path.parent
        self._path = path
        self._read_sheets = read_sheets
        self._columns = columns
        self._picture_names = [_key(columns.image)] if columns.image else _PICTURE_COLUMNS
        self._prompt_names = ["prompt", *map(_key, columns.placeholders())]
        self._id_name = _key(columns.id or "id")
        self._used = {*self._picture_names, *self._prompt_names, self._id_name}
        self._used |= set(map(_key, columns.keep))
        self._warnings: list[str] = []

    def __iter__(self) -> Iterator[Input]:
        with self._read_sheets(self._path) as sheets:
            sheet, above, header = self._find_header(sheets)
            self._read_header(header)
            if others := [other.title for other in sheets if other.title and other is not sheet]:
                self._warnings.append(f"Reading the sheet {sheet.title!r}, and not {others}.")
            with contextlib.closing(sheet.rows(self._used)) as rows:
                below = itertools.islice(enumerate(rows, 1), above + 1, None)
                # Files joined by cat repeat their header.
                filled = (
                    (number, row)
                    for number, row in below
                    if _count_filled(row) and list(map(_text, row)) != header
                )
                yield from self._inputs(filled)

    def warnings(self) -> Iterator[str]:
        return iter(self._warnings)

    def _find_header(self, sheets: list[Sheet]) -> tuple[Sheet, int, Row]:
        """The first row that names the picture column, or else a column of the prompt."""
        tops: list[tuple[Sheet, int, Row]] = []
        errors = []
        for sheet in sheets:
            try:
                with contextlib.closing(sheet.rows(())) as rows:
                    for index, row in enumerate(itertools.islice(rows, _HEADER_WITHIN_ROWS)):
                        # Cut short, since a cell may hold a whole picture.
                        tops.append((sheet, index, [_text(cell)[:1000] for cell in row]))
            except FatalError as error:  # text that is cut at the wrong delimiter seems misquoted
                errors.append(error)
        # A row of one cell is more likely a title, such as "Images", so it comes last. Worksheets
        # keep their order, and among delimiters the one that finds the highest header wins.
        tops.sort(key=lambda top: (_count_filled(top[2]) < 2, 0 if top[0].title else top[1]))
        width = next(
            (_count_filled(row) for *_, row in tops if _names(row, self._picture_names)), 0
        )
        prompt_names = [] if self._columns.image else self._prompt_names
        for top in tops:
            # Below the header of a table without pictures, "image" may be a cell like any other.
            if _names(top[2], self._picture_names) or (
                _names(top[2], prompt_names) and _count_filled(top[2]) >= width
            ):
                return top
        if errors and not tops:
            raise errors[0]
        widest = max((row for _, _, row in tops), key=_count_filled, default=[])
        if not _count_filled(widest):
            raise FatalError(f"{self._path} is empty.")
        raise FatalError(
            f"{self._path} has no header with the column {self._picture_names[0]!r}. Name the "
            f"column of pictures with --image-column. The table begins: {_listed(widest)}."
        )

    def _read_header(self, header: Row) -> None:
        names, columns = list(map(_key, header)), self._columns
        self._width = len(names)
        self._places = {name: place for place, name in enumerate(names) if name in self._used}
        if twice := [name for name in self._places if names.count(name) > 1]:
            raise FatalError(f"{self._path} has more than one column named {twice[0]!r}.")
        has = f"Its columns are {_listed(header)}."
        for name in (columns.id, *columns.keep):
            if name is not None and _key(name) not in self._places:
                raise FatalError(f"{self._path} has no column {name!r}. {has}")
        if columns.prompt is None and "prompt" not in self._places:
            raise FatalError("Say what to ask with --prompt, or give the table a prompt column.")
        self._picture_name = next((n for n in self._picture_names if n in self._places), None)
        self._warnings = [
            f"{{{name}}} in --prompt names no column, and stays text. {has}"
            for name in columns.placeholders()
            if name.replace(" ", "_").isidentifier() and _key(name) not in self._places
        ]
        if not self._picture_name:
            self._warnings.append(f"Asking without pictures: --image-column names none. {has}")
        if columns.prompt is not None and "prompt" in self._places and self._own_prompt_wins():
            self._warnings.append("The table's prompt column, where filled, outranks --prompt.")

    def _own_prompt_wins(self) -> bool:
        return self._prompt_names.count("prompt") == 1  # else --prompt has {prompt}

    def _inputs(self, rows: Iterator[tuple[int, Row]]) -> Iterator[Input]:
        seen: dict[Id, int] = {}
        for count, (number, row) in enumerate(rows, 1):
            cells = {n: row[at] if at < len(row) else None for n, at in self._places.items()}
            kept = {name: _text(cells[_key(name)]) for name in self._columns.keep} or None
            name: Id = f"row {number}"
            try:
                given = _text(cells[self._id_name]) if self._id_name in cells else count
                if given == "":
                    raise ValueError("its id is empty")
                if (first := seen.setdefault(given, number)) != number:
                    raise ValueError(f"row {first} has the id {given!r:.80} already")
                name = given
                if _count_filled(row[self._width :]):
                    raise ValueError("it has more cells than the header, so they may be shifted")
                yield Input(name, self._fields(cells), kept=kept)
            except ValueError as error:
                while seen.setdefault(name, number) != number:
                    name = f"{name}+"
                yield Input(name, {}, f"Row {number}: {error}.", kept=kept)

    def _fields(self, cells: dict[str, Any]) -> dict[str, Any]:
        if any(isinstance(cell, str) and UNDECODED.search(cell) for cell in cells.values()):
            raise ValueError('it is not UTF-8. Save the table as "CSV UTF-8"')
        pictures = _pictures(cells[self._picture_name]) if self._picture_name else []
        if self._picture_name and not pictures:
            raise ValueError(f"its {self._picture_name} cell is empty")
        prompt = _text(cells.get("prompt")) if self._own_prompt_wins() else ""
        if not prompt and self._columns.prompt is None:
            raise ValueError("its prompt cell is empty, and there is no --prompt")
        texts = {name: _text(cells[name]) for name in self._prompt_names if name in cells}
        prompt = prompt or self._columns.fill(lambda name: texts.get(_key(name)))
        return {"images": pictures, "prompt": prompt}


def _key(name: str) -> str:
    return name.strip().casefold()


def _names(row: Row, columns: Container[str]) -> bool:
    return any(_key(cell) in columns for cell in row)


def _count_filled(row: Row) -> int:
    return sum(
        cell is not None and not (isinstance(cell, str) and not cell.strip()) for cell in row
    )


def _listed(row: Row) -> str:
    return f"{', '.join(repr(cell) for cell in row if cell):.300}"


def _text(cell: Any) -> str:
    """A typed cell as a CSV file would have it, so that every format gives the same input."""
    match cell:
        case None | bytes():
            return ""
        case float() if math.isnan(cell):
            return ""
        case float() if cell.is_integer():
            return str(int(cell))
        case datetime.datetime() if cell.time() == datetime.time():  # how a sheet stores a date
            return cell.date().isoformat()
        case {"bytes": _, "path": path}:
            return _text(path)
        case list() if any(isinstance(item, dict) and "bytes" in item for item in cell):
            return _text(list(map(_text, cell)))
        case list() | dict() | bool():
            return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell).strip()


def _pictures(cell: Any) -> list[str | bytes]:
    match cell:
        case list():
            return [picture for item in cell for picture in _pictures(item)]
        case bytes(data) | {"bytes": bytes(data)} if data:  # the second is Hugging Face's Image
            return [data]
        case {"path": place} | {"url": place}:
            return _pictures(place)
    return [text] if (text := _text(cell)) else []
