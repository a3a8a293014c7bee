"""What every kind of input file yields, and the options that say how to read one."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from chiasm.client.gateway import Json

Id = str | int

# How Python decodes bytes that are not UTF-8, with errors="surrogateescape".
UNDECODED = re.compile("[\udc80-\udcff]")
_PLACEHOLDER = re.compile(r"\{([^{}\n]+)\}")


@dataclass(frozen=True)
class Input:
    """One question of a job.

    `fields` has `messages`, or `images` and perhaps `prompt`, and then any settings.
    """

    id: Id
    fields: Json
    # Why it cannot be asked. `fields` is then empty.
    problem: str | None = None
    # Why its answer may not be what the user meant.
    warning: str | None = None
    # The columns that --keep carries into the output.
    kept: Json | None = None
    # `fields` as release 0.1.0 read them, where that differs. Its answers still count as done.
    earlier_fields: Json | None = None
    # With --per-page, the page of its one document.
    page: int | None = None


class Source(Protocol):
    """A folder or file of inputs. It is read as a stream, once to count and once to answer."""

    # Where relative picture paths start.
    folder: Path

    def __iter__(self) -> Iterator[Input]: ...

    def warnings(self) -> Iterator[str]:
        """What the last pass left out or had to assume."""


@dataclass(frozen=True)
class Columns:
    """Which columns of a table, or keys of a JSON line, the job uses."""

    prompt: str | None = None
    image: str | None = None
    id: str | None = None
    keep: tuple[str, ...] = ()

    def placeholders(self) -> list[str]:
        """Everything in braces in the prompt, which may or may not name a column."""
        return _PLACEHOLDER.findall(self.prompt or "")

    def fill(self, value_of: Callable[[str], str | None]) -> str:
        """The prompt with its columns filled in. Where `value_of` gives None, the braces stay."""

        def replace(match: re.Match[str]) -> str:
            value = value_of(match[1])
            return match[0] if value is None else value

        return _PLACEHOLDER.sub(replace, self.prompt or "")
