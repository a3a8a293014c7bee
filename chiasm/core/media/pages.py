"""The `pages` setting: text such as "1-3,7"."""

import re
from collections.abc import Sequence

from chiasm.core.errors import invalid
from chiasm.core.media.limits import MAX_PAGES

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:([-\N{EN DASH}])\s*([0-9]{1,9})?\s*)?")


def parse_pages(text: str | None, count: int) -> list[int]:
    """Page numbers in the order given, each once. A range may run past the last page."""
    numbers: dict[int, None] = {}
    for part in ["1-"] if text is None else text.split(",", MAX_PAGES):
        if not (found := _RANGE.fullmatch(part)):
            raise invalid('its pages must be numbers and ranges, such as "1-3,7".', "pages")
        first = int(found[1])
        last = int(found[3] or max(first, count)) if found[2] else first
        if not 1 <= first <= last:
            message = f'its pages hold "{part.strip()}". Pages count from 1, and ranges go up.'
            raise invalid(message, "pages")
        if first > count:
            has = f"{count} page{'s' * (count != 1)}"
            raise invalid(f"it has {has}, and page {first} is asked for.", "pages")
        numbers |= dict.fromkeys(range(first, min(last, count, first + MAX_PAGES) + 1))
        if len(numbers) > MAX_PAGES:
            message = f"it has {count} pages, and a request may read {MAX_PAGES}. Set pages."
            raise invalid(message, "pages")
    return list(numbers)


def format_pages(numbers: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
