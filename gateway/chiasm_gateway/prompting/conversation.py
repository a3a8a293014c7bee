"""What a prompt and its grammar are made from, in no protocol's shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field

from chiasm.core.errors import invalid
from chiasm_gateway.media.parts import MediaPart
from chiasm_gateway.validation import Fields, Json

Role = Literal["system", "user", "assistant", "tool"]
# From least to most.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
# Where the answer begins: in a new turn of the assistant, inside the last message, or straight
# after that message's end.
Ending = Literal["new turn", "continue", "bare"]
MAX_TOOLS = 128


class TemplateSettings(Fields):
    """The settings of the chat template that REST and gRPC name alike."""

    reasoning_effort: Effort | None = Field(default=None, description="none turns thinking off.")
    continue_final_message: bool = Field(default=False, description="Go on with the last message.")
    add_generation_prompt: bool | None = Field(
        default=None,
        description="Begin the assistant's turn. Default: unless a message is continued.",
    )

    def ending(self) -> Ending:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise invalid(message, "continue_final_message")
        if self.continue_final_message:
            return "continue"
        return "bare" if self.add_generation_prompt is False else "new turn"


class Function(Fields):
    """A function that the model may call."""

    name: ToolName
    description: str | None = None
    parameters: Json | None = Field(default=None, description="A JSON schema.")
    strict: bool = Field(default=False, description="Refuse keywords that cannot be enforced.")


@dataclass(frozen=True)
class Tool:
    """A function, with its description for the chat template."""

    function: Function
    # Templates print this as JSON, so it keeps the client's keys in the client's order.
    definition: Json

    @classmethod
    def of(cls, function: Function) -> "Tool":
        """For protocols whose tools do not have the shape that templates expect."""
        known = function.model_dump(include=set(Function.model_fields), exclude_unset=True)
        return cls(function, {"type": "function", "function": known})


@dataclass(frozen=True)
class ToolChoice:
    """Whether the answer may, must or must not call a tool."""

    mode: Literal["none", "auto", "required"] = "auto"
    # The tools that may be called. None means all. The model is shown all of them either way.
    names: Sequence[str] | None = None
    # Whether one answer may make several calls.
    parallel: bool = True

    @classmethod
    def named(cls, name: str) -> "ToolChoice":
        """One call of this tool."""
        return cls("required", [name], parallel=False)


@dataclass(frozen=True)
class ToolCall:
    """A call that the assistant made earlier."""

    id: str
    name: str
    # JSON text.
    arguments: str


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Role
    content: str | Sequence[str | MediaPart]
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""

    @property
    def parts(self) -> Sequence[str | MediaPart]:
        return [self.content] if isinstance(self.content, str) else self.content


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the leading system messages, since Qwen's templates take only one."""
    count = next(
        (n for n, message in enumerate(messages) if message.role != "system"), len(messages)
    )
    if count < 2:
        return messages
    parts = [part for message in messages[:count] for part in message.parts]
    texts = [part for part in parts if isinstance(part, str)]
    return [Message("system", "\n\n".join(texts) if texts == parts else parts), *messages[count:]]


@dataclass(frozen=True)
class Conversation:
    """Everything that the chat template reads."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    ending: Ending = "new turn"
    reasoning_effort: Effort | None = None
    # The client's own variables for the template.
    variables: Json = field(default_factory=dict)

    def without_files(self) -> "Conversation":
        """A copy that renders the same, and keeps no file or URL in memory."""
        messages = [
            message
            if isinstance(message.content, str)
            else replace(
                message,
                content=[p if isinstance(p, str) else replace(p, source="") for p in message.parts],
            )
            for message in self.messages
        ]
        return replace(self, messages=messages)


@dataclass(frozen=True)
class JsonFormat:
    """An answer that follows a JSON schema."""

    schema: Json
    # Whether a keyword that cannot be enforced is an error. Otherwise it is passed over.
    strict: bool


@dataclass(frozen=True)
class RegexFormat:
    """An answer that matches a regular expression."""

    pattern: str


@dataclass(frozen=True)
class ChoiceFormat:
    """An answer that is one of these texts."""

    choices: Sequence[str]


@dataclass(frozen=True)
class GrammarFormat:
    """An answer that follows a grammar in Lark's or GBNF's syntax."""

    source: str


OutputFormat = JsonFormat | RegexFormat | ChoiceFormat | GrammarFormat
