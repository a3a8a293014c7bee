"""How the gateway checks what clients send, in any protocol."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from chiasm.core.errors import invalid

Json = dict[str, Any]
MAX_IGNORED_FIELDS = 64


class Fields(BaseModel):
    """A checked object of a request. A null means the default, and unknown keys are set aside."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return without_nulls(data) if isinstance(data, dict) else data

    def unknown_fields(self, prefix: str = "") -> "Ignored":
        """The unknown keys, here or further down. Only the first few are ever reported."""
        found: Ignored = {}
        for path, owner in self._unknown_fields(prefix):
            found[path[:200]] = owner
            if len(found) == MAX_IGNORED_FIELDS:
                break
        return found

    def _unknown_fields(self, prefix: str) -> Iterator[tuple[str, type["Fields"]]]:
        for name in self.model_extra or ():
            yield prefix + name, type(self)
        given = self.model_fields_set
        for name, value in self.__dict__.items():
            if name not in given:
                continue
            if isinstance(value, Fields):
                yield from value._unknown_fields(f"{prefix}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Fields):
                for item in value:
                    yield from item._unknown_fields(f"{prefix}{name}[].")


class FrozenFields(Fields):
    """Fields that serve as another object's default. pydantic would copy any others each time."""

    model_config = ConfigDict(frozen=True)


# The fields of a request that had no effect, by path. An unknown one comes with the class that
# lacks it, and one that does not apply to the model with None.
Ignored = dict[str, type[Fields] | None]
Checked = TypeVar("Checked", bound=Fields)


def without_nulls(data: Mapping[str, Any]) -> Json:
    return {name: value for name, value in data.items() if value is not None}


def or_string(expand: Callable[[str], Any], kind: Any) -> BeforeValidator:
    """For a field of type `kind` that also takes a bare string, which means `expand(string)`."""
    return BeforeValidator(
        lambda value: expand(value) if isinstance(value, str) else value,
        json_schema_input_type=str | kind,
    )


def text_or(kind: Any, text: Any = str) -> PlainValidator:
    """For a field that is a string, or else of type `kind`.

    A plain union would report the errors of both, under paths that the client never wrote.
    """
    strings, others = TypeAdapter(text), TypeAdapter(kind)

    def validate(value: Any) -> Any:
        return (strings if isinstance(value, str) else others).validate_python(value, strict=True)

    return PlainValidator(validate, json_schema_input_type=text | kind)


def refusing(*values: str, instead: str) -> BeforeValidator:
    """For a field of which a protocol defines these values, though Chiasm does not serve them."""

    def validate(value: Any) -> Any:
        if value in values:
            raise ValueError(f"{value} is not supported. {instead}")
        return value

    return BeforeValidator(validate)


def checked(kind: type[Checked], data: Any, prefix: str = "") -> Checked:
    """An error names the field, after `prefix`, and never quotes its value."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    keys = first["loc"]
    if keys[:1] == ("logit_bias",):  # what follows is the client's text, not a field's name
        keys = keys[:1]
    path = prefix + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    path = path.removeprefix(".")[:200]
    problem = first["msg"].removeprefix("Value error, ")
    raise invalid(f"{path or 'The request'}: {problem}.", path or None)


def json_object(text: str | bytes, name: str, param: str | None = None) -> Json:
    """Parses a JSON object. `name` is what an error calls it."""
    try:
        data = _parsed(text)
    except ValueError as error:
        raise invalid(f"{name} is not valid JSON: {error}.", param) from None
    if not isinstance(data, dict):
        raise invalid(f"{name} must be a JSON object.", param)
    return data


def _parsed(text: str | bytes) -> Any:
    """msgspec is faster, above all on base64. What it refuses, `json` accepts or explains."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(text)
