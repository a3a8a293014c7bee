"""Streams the cells of CSV, TSV, XLSX and Parquet files. table.py gives them their meaning."""

import codecs
import contextlib
import csv
import re
import warnings
from collections.abc import Callable, Container, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from chiasm.core.errors import FatalError
from chiasm.core.limits import MAX_REQUEST_BYTES

Row = list[Any]

# Tab comes first, so that in a table of one column a comma or semicolon is just text.
_DELIMITERS = "\t,;|"
_PARQUET_BATCH_ROWS = 16


@dataclass(frozen=True)
class Sheet:
    """One place where a file may have its table: a worksheet, or the text cut at one delimiter.

    `rows` takes the lower-case names of the wanted columns. Other columns may come back empty.
    """

    rows: Callable[[Container[str]], Generator[Row]]
    # Only a worksheet has one.
    title: str | None = None


Reader = Callable[[Path], contextlib.AbstractContextManager[list[Sheet]]]


def reader_for(path: Path) -> Reader | None:
    """None for JSONL, which may have any name."""
    match path.suffix.lower():
        case ".xlsx" | ".xlsm":
            return _workbook
        case ".parquet" | ".pq":
            return _parquet
        case ".xls" | ".xlsb" | ".ods" | ".numbers":
            raise FatalError(f"Chiasm cannot read {path.suffix} files. Save it as XLSX or CSV.")
        case ".csv" | ".tsv" | ".tab" | ".txt":
            with open_text(path) as file:
                return None if file.read(4096).lstrip().startswith("{") else _delimited
    return None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or the UTF-16 that PowerShell and Excel write. Bad bytes are left to the caller."""
    try:
        with path.open("rb") as raw:
            utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(
            encoding="utf-16" if utf16 else "utf-8-sig", errors="surrogateescape"
        ) as file:
            yield file
    except (OSError, UnicodeError) as error:
        raise FatalError(f"Cannot read {path}: {error}.") from None


def import_parquet() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:  # the gateway's image leaves it out
        raise FatalError("Parquet files need the package pyarrow.") from None
    return pyarrow.parquet


@contextlib.contextmanager
def _delimited(path: Path) -> Iterator[list[Sheet]]:
    def rows(delimiter: str, _: Container[str]) -> Generator[Row]:
        number = 0
        with open_text(path) as file:
            # Strict, or a quote that is never closed would swallow the rows after it.
            lines = (line.removeprefix("\ufeff") for line in file)
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                for number, row in enumerate(reader, 1):  # noqa: B007
                    yield row
            except csv.Error as error:
                raise FatalError(
                    f"Row {number + 1} of {path} has a stray or unclosed quote ({error}). Put such "
                    'a cell in quotes, and write each quote inside it as "".'
                ) from None

    csv.field_size_limit(MAX_REQUEST_BYTES)  # a cell may be a data: URL
    yield [Sheet(partial(rows, delimiter)) for delimiter in _DELIMITERS]


@contextlib.contextmanager
def _workbook(path: Path) -> Iterator[list[Sheet]]:
    import openpyxl

    def rows(sheet: Any, _: Container[str]) -> Generator[Row]:
        sheet.reset_dimensions()  # some programs record too small a size
        with _reading(path, "an XLSX workbook"):
            for cells in sheet.iter_rows():
                yield list(map(_shown, cells))

    # They concern styles and extensions, which only matter to a program that saves the workbook.
    warnings.filterwarnings("ignore", module="openpyxl")
    with _reading(path, "an XLSX workbook without a password"):
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with contextlib.closing(workbook):
        visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        yield [Sheet(partial(rows, sheet), sheet.title) for sheet in visible]


def _shown(cell: Any) -> Any:
    """A spreadsheet stores the id 007 as the number 7 with the format 000."""
    if type(cell.value) is int and re.fullmatch("0+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


@contextlib.contextmanager
def _parquet(path: Path) -> Iterator[list[Sheet]]:
    parquet = import_parquet()

    def rows(wanted: Container[str]) -> Generator[Row]:
        with (
            _reading(path, "a Parquet file"),
            parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            yield (names := file.schema_arrow.names)
            columns = [name for name in names if name.strip().casefold() in wanted]
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=columns):
                for record in batch.to_pylist():
                    yield [record.get(name) for name in names]

    yield [Sheet(rows)]


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # these libraries raise whatever a damaged file leads them to
        raise FatalError(f"Cannot read {path} as {kind}: {str(error).rstrip('.')}.") from None
