"""A folder of pictures, documents and videos as a job's input."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from chiasm.batch.inputs import Columns, Input
from chiasm.core.errors import FatalError
from chiasm.core.media import DOCUMENT_SUFFIXES, VIDEO_SUFFIXES

_PICTURE = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|gif|bmp|tiff?|avif|hei[cf]|hif|jp2|j2k)$", re.IGNORECASE
)
_OTHER_SUFFIXES = DOCUMENT_SUFFIXES | VIDEO_SUFFIXES


class Folder:
    """A `Source` with one input for each such file in a folder and its subfolders."""

    def __init__(self, path: Path, columns: Columns) -> None:
        if columns.prompt is None:
            raise FatalError("Say what to ask about each file with --prompt.")
        if columns.image or columns.id or columns.keep:
            raise FatalError("A folder has no columns for --image-column, --id-column or --keep.")
        self.folder = path
        self._skipped: set[str] = set()

    def __iter__(self) -> Iterator[Input]:
        yield from self._walk(self.folder, ())

    def warnings(self) -> Iterator[str]:
        if self._skipped:
            count, example = len(self._skipped), min(self._skipped)
            yield (
                f"Ignoring {count} file(s) not named like pictures, PDFs or videos, "
                f"such as {example}."
            )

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
            elif _PICTURE.search(name) or Path(name).suffix.lower() in _OTHER_SUFFIXES:
                yield Input(name, {"images": [f"./{name}"]})  # so that ~ and data: are just names
            else:
                self._skipped.add(name)
