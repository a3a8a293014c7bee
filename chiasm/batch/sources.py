"""Chooses the reader for a job's INPUT."""

from pathlib import Path

from chiasm.batch import sheets
from chiasm.batch.folder import Folder
from chiasm.batch.inputs import Columns, Source
from chiasm.batch.lines import Lines
from chiasm.batch.table import Table
from chiasm.core.errors import FatalError


def open_inputs(path: Path, columns: Columns) -> Source:
    if path.is_dir():
        return Folder(path, columns)
    if not path.is_file():  # not a pipe, because it is read twice
        raise FatalError(f"{path} is neither a folder nor a regular file.")
    if read_sheets := sheets.reader_for(path):
        return Table(path, read_sheets, columns)
    return Lines(path, columns)
