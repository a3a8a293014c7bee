"""The closed set of ways in which a request or a start-up can fail."""

import traceback
from enum import StrEnum


class Code(StrEnum):
    """The `code` of an error in every protocol."""

    INVALID_REQUEST = "invalid_request"
    INVALID_IMAGE = "invalid_image"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    INVALID_API_KEY = "invalid_api_key"
    MODEL_NOT_FOUND = "model_not_found"
    REQUEST_TOO_LARGE = "request_too_large"
    OVERLOADED = "overloaded"
    NUMERIC_FAULT = "numeric_fault"
    INTERNAL_ERROR = "internal_error"
    BACKEND_UNAVAILABLE = "backend_unavailable"
    TIMEOUT = "timeout"


HTTP_STATUS = {
    Code.INVALID_REQUEST: 400,
    Code.INVALID_IMAGE: 400,
    Code.CONTEXT_LENGTH_EXCEEDED: 400,
    Code.INVALID_API_KEY: 401,
    Code.MODEL_NOT_FOUND: 404,
    Code.REQUEST_TOO_LARGE: 413,
    Code.OVERLOADED: 429,
    Code.NUMERIC_FAULT: 500,
    Code.INTERNAL_ERROR: 500,
    Code.BACKEND_UNAVAILABLE: 503,
    Code.TIMEOUT: 504,
}


class ChiasmError(Exception):
    """A request's failure.

    `param` names the field at fault, where one is. `retry_after_s` is for `Code.OVERLOADED`.
    """

    def __init__(
        self, code: Code, message: str, param: str | None = None, *, retry_after_s: int = 1
    ) -> None:
        # They may quote a lone surrogate from the request, which no protocol can carry.
        message = message.encode(errors="replace").decode()
        param = param and param.encode(errors="replace").decode()
        super().__init__(code, message, param)
        self.code = code
        self.message = message
        self.param = param
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return self.message

    def about_image(self, index: int) -> "ChiasmError":
        """The same error, saying which image of the request it concerns."""
        return self.about(f"Image {index + 1}")

    def about(self, subject: str) -> "ChiasmError":
        """The same error, saying which file it concerns."""
        opening, rest = "", self.message
        if self.code == Code.CONTEXT_LENGTH_EXCEEDED:  # see `context_exceeded`
            sentence, space, rest = rest.partition(". ")
            opening = sentence + space
        return ChiasmError(self.code, f"{opening}{subject}: {rest}", self.param)


class FatalError(Exception):
    """A process cannot start or go on. It is shown as one message, without a traceback."""


def invalid(message: str, param: str | None = None) -> ChiasmError:
    return ChiasmError(Code.INVALID_REQUEST, message, param)


def internal(error: BaseException) -> ChiasmError:
    """What a caller is told of a bug. The exception's text may hold a prompt, so it stays out."""
    return ChiasmError(
        Code.INTERNAL_ERROR,
        f"Chiasm hit a bug ({type(error).__name__}). The server's log has the traceback.",
    )


def is_bug(error: Exception) -> bool:
    """Whether an exception from reading a file means wrong code or a wrong library, not a bad file.

    Pillow raises these types on bad files too, so its own do not count.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_pillow = frame.f_globals.get("__name__", "").startswith("PIL.")
    return isinstance(error, (AttributeError, ImportError, NameError, TypeError)) and not in_pillow


def prompt_too_long(text_tokens: int, image_tokens: int, limit: int, reason: str) -> ChiasmError:
    """`reason` says what sets the limit."""
    remedy = "Shorten the text"
    if image_tokens:
        remedy += (
            ", send fewer images or pages, or shrink them with max_dynamic_patch or max_pixels"
        )
    return context_exceeded(
        limit,
        f"The prompt has {text_tokens + image_tokens} tokens ({text_tokens} of text and "
        f"{image_tokens} of images), which leaves no room for an answer. {remedy}. {reason}",
    )


def context_exceeded(limit: int, details: str) -> ChiasmError:
    """The message begins as OpenAI's does, since clients such as LiteLLM match on those words."""
    message = f"This model's maximum context length is {limit} tokens. {details}"
    return ChiasmError(Code.CONTEXT_LENGTH_EXCEEDED, message)
