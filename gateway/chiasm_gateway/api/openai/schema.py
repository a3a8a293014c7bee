"""The fields that chat and text completions share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from chiasm.core.errors import invalid
from chiasm_gateway.generation.request import Decoding, Scoring
from chiasm_gateway.prompting.conversation import (
    ChoiceFormat,
    GrammarFormat,
    JsonFormat,
    OutputFormat,
    RegexFormat,
)
from chiasm_gateway.validation import (
    Checked,
    Fields,
    FrozenFields,
    Json,
    checked,
    json_object,
    text_or,
    without_nulls,
)

# Fields of other servers that are not supported, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    "use_beam_search": (False,),
    "web_search_options": (),
}
_INSTEAD = {"functions": "Use tools.", "function_call": "Use tool_choice."}

Choices = Annotated[list[str], Field(min_length=1)]


class Tagged(Fields):
    """An object whose `type` names the one other field that it needs, if it has such a field."""

    type: str

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.__dict__.get(self.type, "") is None:
            raise ValueError(f"the type {self.type} needs the field {self.type}")
        return self


class JsonSchema(Fields):
    """A schema for the answer. Its name and description are not shown to the model."""

    name: Any = None
    description: Any = None
    schema_: Json = Field(default={}, alias="schema")
    strict: bool = Field(default=False, description="Refuse keywords that cannot be enforced.")


class ResponseFormat(Tagged, FrozenFields):
    """What the answer must follow."""

    type: Literal["text", "json_object", "json_schema", "regex_schema"]
    json_schema: JsonSchema | None = None
    regex_schema: str | None = None

    def output_format(self) -> OutputFormat | None:
        if self.type == "json_object":
            return JsonFormat({"type": "object"}, strict=True)
        if self.type == "json_schema" and self.json_schema:
            return JsonFormat(self.json_schema.schema_, self.json_schema.strict)
        return RegexFormat(self.regex_schema or "") if self.type == "regex_schema" else None


class StructuredOutputs(FrozenFields):
    """vLLM's form of `response_format`. Set one of its fields."""

    json_: Any = Field(default=None, alias="json", description="A JSON schema, or its text.")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = Field(default=None, description="In Lark's or GBNF's syntax.")


class StreamOptions(FrozenFields):
    """What a stream holds besides the answer."""

    include_usage: bool = False


class TextPart(Fields):
    """A piece of a prediction."""

    type: Literal["text"]
    text: str


class Prediction(Fields):
    """A guess at the answer. Where it is right, the answer comes sooner."""

    type: Literal["content"]
    content: Annotated[str | list[TextPart], text_or(list[TextPart])] | None = None
    token_ids: list[int] | None = Field(default=None, description="In place of content.")

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if (self.content is None) == (self.token_ids is None):
            raise ValueError("it needs either content or token_ids")
        return self

    def guess(self) -> str | list[int]:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content)
        return self.content or self.token_ids or ""


class CompletionRequest(Decoding, Scoring):
    """What chat and text completions share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    prediction: Prediction | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = Field(default=None, description="As structured_outputs.json.")
    guided_regex: str | None = Field(default=None, description="As structured_outputs.regex.")
    guided_choice: Choices | None = Field(default=None, description="As structured_outputs.choice.")
    guided_grammar: str | None = Field(default=None, description="As structured_outputs.grammar.")

    def output_format(self) -> OutputFormat | None:
        new = self.structured_outputs
        formats = {"response_format": self.response_format.output_format()}
        if new.json_object:
            formats["structured_outputs.json_object"] = JsonFormat({"type": "object"}, strict=True)
        for prefix, schema, regex, choice, grammar in [
            ("structured_outputs.", new.json_, new.regex, new.choice, new.grammar),
            (
                "guided_",
                self.guided_json,
                self.guided_regex,
                self.guided_choice,
                self.guided_grammar,
            ),
        ]:
            if schema is not None:
                formats[f"{prefix}json"] = JsonFormat(
                    _schema(schema, f"{prefix}json"), strict=False
                )
            if regex is not None:
                formats[f"{prefix}regex"] = RegexFormat(regex)
            if choice is not None:
                formats[f"{prefix}choice"] = ChoiceFormat(choice)
            if grammar is not None:
                formats[f"{prefix}grammar"] = GrammarFormat(grammar)
        given = without_nulls(formats)
        if len(given) > 1:
            first, second, *_ = given
            raise invalid(f"{first} and {second} cannot both bind the answer.", second)
        return next(iter(given.values()), None)


def checked_body(
    kind: type[Checked], data: Json, unsupported: Mapping[str, tuple[Any, ...]] = UNSUPPORTED
) -> Checked:
    """Refuses the unsupported fields that ask for something, and drops the others."""
    for name in data.keys() & unsupported.keys():
        if data.pop(name) not in (None, *unsupported[name]):
            raise invalid(f"{name} is not supported. {_INSTEAD.get(name, '')}".strip(), name)
    return checked(kind, data)


def _schema(given: Any, param: str) -> Json:
    if isinstance(given, str):
        return json_object(given, param, param)
    if not isinstance(given, dict):
        raise invalid(f"{param} must be a JSON schema, or its text.", param)
    return given
