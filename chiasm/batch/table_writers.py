"""Writes tables as CSV, TSV, XLSX and Parquet, so that no text in them is taken for a formula."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from chiasm.batch.sheets import Row, import_parquet
from chiasm.core.errors import FatalError

# Each column's title, with the types of its values.
Titles = dict[str, set[type]]

# What a spreadsheet would evaluate when it opens a CSV file. A signed number is harmless.
_FORMULA = re.compile(r"(?![+-]?\d+([.,]\d+)*$)(\s*[=+\-@]|[\t\r])")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_XLSX_MAX_ROWS, _XLSX_MAX_COLUMNS, _XLSX_MAX_CELL_CHARACTERS = 1 << 20, 1 << 14, 32767
_PARQUET_GROUP_ROWS = 10_000


def valid_unicode(text: str) -> str:
    """A file name that is not UTF-8 holds surrogates, which no table can."""
    return text.encode(errors="backslashreplace").decode()


def _write_delimited(delimiter: str, path: Path, titles: Titles, rows: Iterator[Row]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return f"'{value}" if _FORMULA.match(value) else value
        return json.dumps(value) if isinstance(value, bool) else value

    # Without a BOM, Excel reads the file in a legacy encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        # Text is always quoted, since some locales' spreadsheets also cut at semicolons.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(cell, row) for row in itertools.chain([list(titles)], rows))


def _write_workbook(path: Path, titles: Titles, rows: Iterator[Row]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = _NOT_XML.sub("\ufffd", valid_unicode(value))
        written = WriteOnlyCell(sheet, text)
        written.data_type = "s"  # openpyxl takes text that begins with = for a formula
        return written

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    try:
        for number, row in enumerate(itertools.chain([list(titles)], rows), 1):
            longest = max(len(value) for value in row if isinstance(value, str))
            for what, size, limit in (
                ("rows in a sheet", number, _XLSX_MAX_ROWS),
                ("columns in a sheet", len(row), _XLSX_MAX_COLUMNS),
                ("characters in a cell", longest, _XLSX_MAX_CELL_CHARACTERS),
            ):
                if size > limit:
                    raise FatalError(
                        f"XLSX allows {limit} {what}, which the row {row[0]!r:.80} exceeds. "
                        "Export to CSV or Parquet."
                    )
            sheet.append(list(map(cell, row)))
    finally:
        workbook.save(path)  # which also closes its temporary file


def _write_parquet(path: Path, titles: Titles, rows: Iterator[Row]) -> None:
    parquet = import_parquet()
    import pyarrow

    def type_of(types: set[type]) -> str:
        if types in ({float}, {int, float}):
            return "double"
        return "bool" if types == {bool} else "int64" if types == {int} else "string"

    def column(values: tuple[Any, ...], kind: str) -> list[Any]:
        if kind != "string":
            return list(values)
        return [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]

    kinds = list(map(type_of, titles.values()))
    schema = pyarrow.schema(list(zip(map(valid_unicode, titles), kinds, strict=True)))
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(itertools.islice(rows, _PARQUET_GROUP_ROWS)):
            columns = list(map(column, zip(*group, strict=True), kinds))
            writer.write_table(pyarrow.table(columns, schema=schema))


WRITERS: dict[str, Callable[[Path, Titles, Iterator[Row]], None]] = {
    "csv": partial(_write_delimited, ","),
    "tsv": partial(_write_delimited, "\t"),
    "xlsx": _write_workbook,
    "parquet": _write_parquet,
}
