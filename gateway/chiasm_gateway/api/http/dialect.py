"""What an HTTP dialect is: a way to write a request, its reply and its errors as JSON."""

import abc
from typing import ClassVar

import msgspec

from chiasm.core.errors import HTTP_STATUS, ChiasmError
from chiasm_gateway.generation.job import Delta, Job, Usage
from chiasm_gateway.generation.model import ServedModel
from chiasm_gateway.generation.request import Request
from chiasm_gateway.validation import Fields, Json

to_json = msgspec.json.Encoder().encode

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Dialect(abc.ABC):
    """One route's JSON. An instance serves one request, and its docstring describes the route."""

    # The body's fields, for the OpenAPI document.
    BODY: ClassVar[type[Fields]]

    def __init__(self, model: ServedModel) -> None:
        self.model = model

    @abc.abstractmethod
    def parse(self, data: Json) -> Request:
        """Runs in a thread. It may note how to reply, but must keep nothing large of the body."""

    @staticmethod
    def error_body(error: ChiasmError) -> Json:
        """In OpenAI's shape, unless a dialect has its own."""
        status = HTTP_STATUS[error.code]
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
        return {"error": fields}


class PromptDialect(Dialect):
    """A dialect whose reply needs only the tokenized prompt, and no GPU."""

    @abc.abstractmethod
    def reply(self, job: Job, max_model_len: int) -> Json: ...


class AnswerDialect(Dialect):
    """A dialect whose reply holds generated answers, as one object or as server-sent events."""

    # Set by `parse`.
    streamed = False
    # The memory that what it has kept for the reply will take, with its copies on the way out.
    kept_bytes = 0
    job: Job

    def begin(self, job: Job) -> None:
        self.job = job

    @abc.abstractmethod
    def add(self, delta: Delta, usage: Usage) -> bytes:
        """Returns the delta's events if the reply is streamed, and otherwise keeps it."""

    @abc.abstractmethod
    def last_events(self, usage: Usage) -> bytes: ...

    @abc.abstractmethod
    def whole(self, usage: Usage) -> Json:
        """The reply, if it is not streamed."""

    def error_event(self, error: ChiasmError) -> bytes:
        return event(self.error_body(error))


def event(body: Json) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"


def named_event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})
