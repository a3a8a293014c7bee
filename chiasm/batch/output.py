"""The output file, which is also all that a job remembers.

It is a stored format: every later release must resume it, with the same digests.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from chiasm.batch.inputs import Id
from chiasm.client.gateway import Json
from chiasm.core.errors import FatalError

VERSION = 1

# Line breaks to some readers, although JSON allows them in a string.
_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_ELSEWHERE = "Give another -o, or delete the file to start again."


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=_bytes_digest)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _bytes_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def why_unreadable(row: object) -> str | None:
    """Why this is not a row in a format that this release reads."""
    match row:
        case {"version": int(version)} if version > VERSION:
            return f"is in format {version}, which needs a newer Chiasm"
        case {"id": str() | int(), "input_digest": str()}:
            return None
    return "is not a row that chiasm batch wrote"


class Stored(NamedTuple):
    """What a job remembers of a row."""

    input_digest: str
    failed: bool
    warned: bool
    finish_reason: str

    @classmethod
    def of(cls, row: Json) -> Self:
        reason = sys.intern(str(row.get("finish_reason", "")))
        return cls(row["input_digest"], "error" in row, "warning" in row, reason)


class Output:
    """The output file, as a context manager. Entering locks it and reads earlier rows."""

    def __init__(self, path: Path, model: str, settings: Json) -> None:
        self.path = path
        self.stored: dict[Id, Stored] = {}
        self._stamp = {"version": VERSION, "model": model, "settings_digest": digest(settings)}

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise FatalError(f"{self.path} is not a regular file, so a job could not resume it.")
        with self._writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._lock(self.path)
        try:
            with self._writing():
                self._load()
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing(), self._file:
            os.fsync(self._file.fileno())

    def has(self, name: Id, input_digest: str) -> bool:
        """Whether this input has a row. Raises if its id has an answer to a different input."""
        if (row := self.stored.get(name)) is None:
            return False
        if row.input_digest != input_digest and not row.failed:
            raise FatalError(
                f"{self.path} has an answer for the id {name!r:.200}, but to another prompt, "
                f"picture or setting than the input has now. {_ELSEWHERE}"
            )
        return row.input_digest == input_digest

    def write(self, name: Id, input_digest: str, result: Json) -> Stored:
        row = {"id": name, **result, **self._stamp, "input_digest": input_digest}
        line = json.dumps(row, ensure_ascii=False).translate(_ESCAPES) + "\n"
        with self._writing():
            # A file name that is not UTF-8 holds surrogates, which become JSON's own escapes.
            self._file.write(line.encode(errors="backslashreplace"))
            self._file.flush()
        return Stored.of(row)

    def drop_errors(self, *, keep: Container[Id]) -> None:
        """Replaces the file in one step, so that a kill leaves the old one or the new."""
        dropped = {name for name, row in self.stored.items() if row.failed and name not in keep}
        if not dropped:
            return
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.new")
        with self._writing(), self._file as old:
            self._file = self._lock(draft)
            self._file.truncate(0)
            old.seek(0)
            self._file.writelines(
                line for line in old if line.strip() and json.loads(line)["id"] not in dropped
            )
            self._file.flush()
            os.fsync(self._file.fileno())
            shutil.copymode(target, draft)
            draft.replace(target)
        self.stored = {name: row for name, row in self.stored.items() if name not in dropped}

    def _load(self) -> None:
        self._file.seek(0)
        line = b"\n"
        for number, line in enumerate(self._file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except ValueError:
                # A kill tears the last row; a power cut may leave zeros in its place.
                if not line.endswith(b"\n") and line.startswith((b"{", b"\0")):
                    self._file.truncate(self._file.tell() - len(line))
                    return
                row = None
            self._admit(row, number)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _admit(self, row: Any, number: int) -> None:
        if not (problem := why_unreadable(row)):
            if row.get("model") != self._stamp["model"]:
                problem = f"was answered by {row.get('model')}, not {self._stamp['model']}"
            elif row.get("settings_digest") != self._stamp["settings_digest"]:
                problem = (
                    "was answered with another --prompt, --system, --json-schema, --keep, "
                    "--per-page or request setting such as --max-tokens"
                )
        if problem:
            raise FatalError(f"Line {number} of {self.path} {problem}. {_ELSEWHERE}")
        self.stored[row["id"]] = Stored.of(row)

    def _lock(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise FatalError(f"Another job is writing to {self.path}.") from None
        except OSError:
            pass  # some cluster file systems have no locks
        return file

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FatalError(f"Cannot write {self.path}: {error.strerror}.") from None
