"""What a client may ask. REST and gRPC requests both pass these checks."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from chiasm.core.errors import invalid
from chiasm.core.limits import MAX_BANNED_SEQUENCES, MAX_CHOICES, MAX_TILES, MAX_TOP_LOGPROBS

Json = dict[str, Any]

# Fields of other servers that are not supported, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}


def _or_string(expand: Any, kind: Any) -> BeforeValidator:
    """For a field of type `kind`, which a bare string stands for as `expand(string)`."""
    return BeforeValidator(
        lambda value: expand(value) if isinstance(value, str) else value,
        json_schema_input_type=str | kind,
    )


def _source(value: Any) -> str | bytes:
    if not isinstance(value, str | bytes):  # bytes come from gRPC
        raise ValueError("Input should be a valid string")
    return value


def _prompts(value: Any) -> list[str | list[int]]:
    def is_one(prompt: Any) -> bool:
        is_ids = isinstance(prompt, list) and all(type(i) is int for i in prompt)
        return bool(prompt) and (is_ids or isinstance(prompt, str))

    prompts = [value] if is_one(value) else value
    if not (prompts and isinstance(prompts, list) and all(map(is_one, prompts))):
        raise ValueError("Input should be a text, token ids, or a list of either, and not empty")
    return prompts


MaxTiles = Annotated[int, Field(ge=1, le=MAX_TILES)]
Phrase = Annotated[str, Field(max_length=256)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class _Body(BaseModel):
    """A null means the field's default, and unknown keys are tolerated."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class _Tagged(_Body):
    """Its `type` names the one other field that it needs, if it has such a field."""

    type: str

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if getattr(self, self.type, "") is None:
            raise ValueError(f"the type {self.type} needs the field {self.type}")
        return self


class ImageUrl(_Body):
    url: Annotated[str | bytes, PlainValidator(_source, json_schema_input_type=str)] = Field(
        description="A base64 data URL, bare base64, an http(s) URL, or an allowed file path."
    )
    detail: Literal["auto", "low", "medium", "high"] = Field(
        "auto", description="low, medium and high are at most 6, 12 and 24 tiles."
    )
    max_dynamic_patch: MaxTiles | None = Field(None, description="The most tiles for this image.")


class Part(_Tagged):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl, _or_string(lambda url: {"url": url}, ImageUrl)] | None = None

    @property
    def image(self) -> ImageUrl | None:
        return self.image_url if self.type == "image_url" else None


class CalledFunction(_Body):
    name: Name
    arguments: str = ""


class ToolCall(_Body):
    id: str = ""
    function: CalledFunction


class ChatMessage(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part], _or_string(lambda text: [{"type": "text", "text": text}], list[Part])
    ] = []
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""


class Function(_Body):
    name: Name
    description: str | None = None
    parameters: Json | None = Field(None, description="A JSON schema.")
    strict: bool = False


class Tool(_Body):
    type: Literal["function"]
    function: Function


class JsonSchema(_Body):
    schema_: Json = Field({}, alias="schema")
    strict: bool = Field(False, description="Refuse keywords that cannot be enforced.")


class ResponseFormat(_Tagged):
    type: Literal["text", "json_object", "json_schema", "regex_schema"]
    json_schema: JsonSchema | None = None
    regex_schema: str | None = None


class StreamOptions(_Body):
    include_usage: bool = False


class ProcessorOptions(_Body):
    max_dynamic_patch: MaxTiles | None = None


class Request(_Body):
    """What chat and text completions share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES, description="Answers to each prompt.")
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0, lt=2**31, description="Nothing stops the answer before this.")
    temperature: float = Field(1.0, ge=0, le=2, description="0 is greedy.")
    top_k: int = Field(0, ge=-1, description="0 or -1 keeps all tokens.")
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=1024, description="By token id.")
    bad_words: list[Phrase] = Field([], max_length=MAX_BANNED_SEQUENCES // 2)
    stop: Annotated[list[Phrase], _or_string(lambda stop: [stop], list[Phrase])] = Field(
        [], max_length=32
    )
    stop_token_ids: list[int] = Field([], max_length=256)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = Field(True, description="false keeps <ref> and <box> in the text.")
    response_format: ResponseFormat = ResponseFormat(type="text")
    return_token_ids: bool = False


class ChatRequest(Request):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1, description="Outranks max_tokens.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    max_dynamic_patch: MaxTiles | None = Field(None, description="The most tiles for each image.")
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    chat_template_kwargs: Json = Field({}, description="Variables for the chat template.")
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    echo: Literal[False] = False


class TextRequest(Request):
    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ]
    max_tokens: int = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = Field(False, description="Begin the text with the prompt.")


Kind = TypeVar("Kind", bound=Request)


def check(kind: type[Kind], data: Json, defaults: Json) -> Kind:
    """Errors name the field, and never quote its value."""
    given = {name: value for name, value in data.items() if value is not None}
    for name in given.keys() & _UNSUPPORTED.keys():
        if given[name] not in _UNSUPPORTED[name]:
            hint = " Use response_format." if name.startswith(("guided", "structured")) else ""
            raise invalid(f"{name} is not supported.{hint}", name)
    try:
        return kind.model_validate(defaults | given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        keys = first["loc"]
        if keys[0] in ("logit_bias", "tool_choice"):  # what follows is not a field's name
            keys = keys[:1]
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)[1:]
        raise invalid(f"{path}: {first['msg'].removeprefix('Value error, ')}.", path) from None
