"""Reports the fields of a request that had no effect, so that a slip does not pass in silence."""

import difflib
import itertools
import logging
from urllib.parse import quote

from chiasm_gateway.validation import Fields, Ignored

log = logging.getLogger(__name__)

HEADER = "chiasm-ignored-fields"
_MAX_IN_HEADER = 32
_MAX_NAME_CHARACTERS = 80
_MAX_WARNINGS = 256


class IgnoredFields:
    """Warns once about each name, up to a bound, since clients choose the names."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def report(self, fields: Ignored) -> str:
        """Returns the header's value."""
        names = []
        for path, owner in itertools.islice(fields.items(), _MAX_IN_HEADER):
            # The name is the client's text, and must be harmless in a header and a log line.
            name = quote(path[:_MAX_NAME_CHARACTERS], safe="[]", errors="replace")
            names.append(name := name[:_MAX_NAME_CHARACTERS] or '""')
            if name not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(name)
                log.warning("ignoring the request field %s: %s", name, _reason(name, owner))
                if len(self._warned) == _MAX_WARNINGS:
                    log.warning("from now on, only the header %s names ignored fields", HEADER)
        return ", ".join(names + ["..."] * (len(fields) > _MAX_IN_HEADER))


def _reason(name: str, owner: type[Fields] | None) -> str:
    if owner is None:
        return "it does not apply to this model, this server or the file"
    known = [field.alias or key for key, field in owner.model_fields.items()]
    nearest = difflib.get_close_matches(name.rpartition(".")[2], known, n=1)
    return f"it is unknown. Did the client mean {nearest[0]}?" if nearest else "it is unknown"
