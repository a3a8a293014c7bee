"""Log lines as text or JSON. One that concerns a request has its id, and none of its content."""

import json
import logging
import os
import traceback
from datetime import UTC, datetime
from typing import Any

from chiasm.observe.origin import current_origin
from chiasm.options import CommonOptions, LogFormat

_PACKAGES = ("chiasm", "chiasm_encoder", "chiasm_gateway", "chiasm_kernels", "chiasm_llm")


def set_up_logging(title: str, options: CommonOptions) -> None:
    as_json = options.log_format == LogFormat.JSON
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(title.removeprefix("chiasm-"), as_json))
    logging.basicConfig(handlers=[handler])
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(options.log_level.upper())
    if as_json:
        logging.captureWarnings(True)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


class _Formatter(logging.Formatter):
    """Formats a record. Its `facts`, given through `extra`, become fields."""

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = dict(getattr(record, "facts", {}))
        if origin := current_origin():
            fields["request_id"] = origin.request_id
        error = record.exc_info and record.exc_info[1]
        trace = _describe(error, with_text=origin is None) if error else ""
        if not self._as_json:
            head = f"{self.formatTime(record, '%T')} {record.levelname:<7} {self._process}:"
            pairs = (f"{name}={value}" for name, value in fields.items())
            return " ".join([head, record.getMessage(), *pairs]) + (trace and f"\n{trace}")
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
        }
        return json.dumps(line | fields | ({"traceback": trace} if trace else {}))


def _describe(error: BaseException, *, with_text: bool) -> str:
    """The text of an exception that a request caused may quote its prompt."""
    if with_text:
        return "".join(traceback.format_exception(error)).rstrip()
    frames = "".join(traceback.format_tb(error.__traceback__))
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    causes = [_describe(cause, with_text=False) for cause in inner if cause and cause is not error]
    own = f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
    return "\n\nIt caused:\n\n".join([*causes, own])
