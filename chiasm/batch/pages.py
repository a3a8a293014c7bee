"""--per-page: turns each document of a job into one input for each page."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePosixPath

from chiasm.batch.inputs import Id, Input, Source
from chiasm.client.gateway import Json
from chiasm.client.messages import part_of
from chiasm.client.pictures import is_data_url, is_url, read_picture
from chiasm.core.errors import ChiasmError
from chiasm.core.media import DOCUMENT_SUFFIXES, Document, Workers, kind_of
from chiasm.core.media.pages import parse_pages
from chiasm.options.client import Reading

# A large file is never sent whole, so it may exceed the limit on a request. A worker must hold it.
_MAX_FILE_BYTES = 512 << 20
# Pages are asked in order, so only the last few files are wanted again.
_OPEN_FILES = 4
_COUNTED_AT_ONCE = 64


class Pages:
    """A `Source` with the inputs of another, except that a document alone becomes its pages.

    The first pass counts the pages, and later ones read no file.
    """

    def __init__(self, whole: Source, workers: Workers, reading: Reading) -> None:
        self.folder = whole.folder
        self._whole = whole
        self._workers = workers
        self._pages = reading.pages
        self._dpi = reading.dpi
        # Each document's page numbers, or why it has none. None if it is a picture after all.
        self._found: dict[Id, range | list[int] | str | None] = {}
        self._file = functools.lru_cache(_OPEN_FILES)(self._new_file)
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Input]:
        inputs = iter(self._whole)
        with ThreadPoolExecutor(self._workers.count) as counters:
            while some := list(itertools.islice(inputs, _COUNTED_AT_ONCE)):
                new = [i for i in some if i.id not in self._found and _may_be_document(i)]
                for found, pages in zip(new, counters.map(self._count, new), strict=True):
                    self._found[found.id] = pages
                for found in some:
                    yield from self._split(found)

    def warnings(self) -> Iterator[str]:
        return self._whole.warnings()

    def part(self, found: Input) -> Json:
        """The message part that shows this input's page. It blocks, and any thread may call it."""
        assert found.page is not None
        (place,) = found.fields["images"]
        with self._lock:
            file = self._file(place)
        data, pages = file.open().page_to_send(found.page, self._dpi)
        return part_of(data, place, Reading(pages=pages, dpi=self._dpi))

    def _split(self, found: Input) -> Iterator[Input]:
        match self._found.get(found.id):
            case None:
                yield found
            case str(problem):
                yield Input(found.id, {}, problem, kept=found.kept)
            case numbers:
                for page in numbers:
                    yield replace(found, id=f"{found.id}#page={page}", page=page)

    def _count(self, found: Input) -> range | list[int] | str | None:
        (place,) = found.fields["images"]
        try:
            data = read_picture(place, self.folder, _MAX_FILE_BYTES)
        except ChiasmError as error:
            return error.message
        if kind_of(data) != "document":
            return None
        try:
            document = Document(self._workers, data)
            if (count := document.count()) == 1 and not document.scalable:
                return None  # a TIFF with a thumbnail
            return parse_pages(self._pages, count) if self._pages else range(1, count + 1)
        except ChiasmError as error:
            return f"Cannot use {found.id}: {error}"

    def _new_file(self, place: str | bytes) -> "_File":
        return _File(
            self._workers, functools.partial(read_picture, place, self.folder, _MAX_FILE_BYTES)
        )


class _File:
    """A document that is read once, by whichever of its pages' threads comes first."""

    def __init__(self, workers: Workers, read: Callable[[], bytes]) -> None:
        self._open = functools.cache(lambda: Document(workers, read()))
        self._lock = threading.Lock()

    def open(self) -> Document:
        with self._lock:
            return self._open()


def _may_be_document(found: Input) -> bool:
    """Goes by the name, or a job would download every picture an extra time."""
    match found.fields.get("images"):
        case [bytes(data)]:
            return kind_of(data) == "document"
        case [str(place)] if is_data_url(place):
            return True
        case [str(place)]:
            path = place.partition("#")[0].partition("?")[0] if is_url(place) else place
            return PurePosixPath(path).suffix.lower() in DOCUMENT_SUFFIXES
    return False
