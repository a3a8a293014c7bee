"""The request id and trace context that follow a request through the services."""

import contextlib
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

REQUEST_ID = "x-request-id"
# W3C Trace Context.
_TRACE_HEADERS = ("traceparent", "tracestate")
# A caller's values go into logs, headers and gRPC metadata, so all three must be able to hold them.
_is_request_id = re.compile("[!-~]{1,128}").fullmatch
_is_trace_value = re.compile("[!-~]([ -~]{0,510}[!-~])?").fullmatch


@dataclass(frozen=True)
class Origin:
    """A request's id, and the headers of its trace."""

    request_id: str
    trace: Mapping[str, str]

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "Origin":
        """From HTTP headers. Without a usable id, the request gets a new one."""
        given = headers.get(REQUEST_ID, "")
        trace = {n: headers[n] for n in _TRACE_HEADERS if _is_trace_value(headers.get(n, ""))}
        return cls(given if _is_request_id(given) else secrets.token_hex(12), trace)

    @classmethod
    def of_metadata(cls, metadata: Iterable[tuple[str, str | bytes]] | None) -> "Origin":
        return cls.of({key: value for key, value in metadata or () if isinstance(value, str)})

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Marks the block's log lines and onward calls, in its tasks and threads too."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Origin | None] = ContextVar("origin", default=None)


def current_origin() -> Origin | None:
    return _current.get()


def onward_headers() -> dict[str, str]:
    """What the next service needs to continue the current request."""
    origin = _current.get()
    return {REQUEST_ID: origin.request_id, **origin.trace} if origin else {}
