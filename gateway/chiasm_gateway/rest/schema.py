"""The body of a chat completion request, and its translation into the gateway's own types."""

import json
import secrets
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from chiasm.errors import ChiasmError, invalid
from chiasm.generation import Image, Sampling
from chiasm.limits import MAX_TILES, MAX_TOP_LOGPROBS
from chiasm_gateway.chat import Settings
from chiasm_gateway.media import read_image_url
from chiasm_gateway.prompt import Message

# Known fields that are not supported, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "stop_token_ids": ([],),
    "skip_special_tokens": (True,),
    "modalities": (["text"],),
    "audio": (),
}

MaxTiles = Annotated[int, Field(ge=1, le=MAX_TILES)]


class _Body(BaseModel):
    """A null means the field's default, and unknown keys are tolerated."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class ImageUrl(_Body):
    url: str
    max_dynamic_patch: MaxTiles | None = None


class Part(_Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_content(self) -> "Part":
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs the field {self.type}")
        return self


class ChatMessage(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field([], description="A string, or a list of parts.")

    @field_validator("content", mode="before")
    @classmethod
    def _bare_text(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value


class StreamOptions(_Body):
    include_usage: bool = False


class ChatRequest(_Body):
    model: str | None = None
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, description="0 or -1 keeps all tokens.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=256)]] = Field([], max_length=32)
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    max_dynamic_patch: MaxTiles | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def to_settings(self) -> Settings:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true.", "top_logprobs")
        sampling = Sampling(
            # Fixed here, so that another replica can resume with the same draws.
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            temperature=self.temperature,
            top_k=min(max(0, self.top_k), 2**31),
            top_p=self.top_p,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )
        max_tokens = self.max_completion_tokens or self.max_tokens or 0
        return Settings(sampling, max_tokens, [stop for stop in self.stop if stop], self.ignore_eos)

    def to_messages(self) -> list[Message]:
        messages, count = [], 0
        for message in self.messages:
            parts: list[str | Image] = []
            for part in message.content:
                if part.type == "image_url" and part.image_url:
                    parts.append(self._image(part.image_url, count))
                    count += 1
                else:
                    parts.append(part.text or "")
            messages.append(
                Message("system" if message.role == "developer" else message.role, parts)
            )
        return messages

    def _image(self, source: ImageUrl, index: int) -> Image:
        try:
            data = read_image_url(source.url)
        except ChiasmError as error:
            raise error.about_image(index) from None
        return Image(data, source.max_dynamic_patch or self.max_dynamic_patch or 0)


Body = TypeVar("Body", bound=BaseModel)


def parse(kind: type[Body], raw: bytes) -> Body:
    """Errors name the field, and never quote its value."""
    try:
        data = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise invalid(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise invalid("The body must be a JSON object.")
    for name, neutral in _UNSUPPORTED.items():
        if data.get(name) is not None and data[name] not in neutral:
            raise invalid(f"{name} is not supported.", name)
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])
        message = first["msg"].removeprefix("Value error, ")
        raise invalid(f"{path[1:]}: {message}.", path[1:]) from None
