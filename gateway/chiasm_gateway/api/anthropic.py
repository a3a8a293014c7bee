"""Anthropic's dialect: `/v1/messages` and `/v1/messages/count_tokens`."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from chiasm.core.errors import HTTP_STATUS, ChiasmError, invalid
from chiasm_gateway.api.http.blocks import Block, BlockDialect
from chiasm_gateway.api.http.dialect import Dialect, PromptDialect, named_event
from chiasm_gateway.generation.job import Job, Usage
from chiasm_gateway.generation.request import Decoding, Phrase, Request
from chiasm_gateway.media.parts import FileOptions, MediaPart, SentAs
from chiasm_gateway.media.sizing import ProcessorOptions
from chiasm_gateway.prompting.conversation import (
    MAX_TOOLS,
    Conversation,
    Effort,
    Function,
    JsonFormat,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    ToolName,
    with_one_system_message,
)
from chiasm_gateway.validation import Fields, Json, checked, refusing, text_or

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    # Anthropic has no word for it, and its clients know this one for an answer that was cut short.
    "repetition": "max_tokens",
    "tool_calls": "tool_use",
}
# Claude Code's system prompt begins with this block. It varies, and would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header"
_FAILED = "The tool call failed.\n"
_NO_STORED_FILES = refusing("file", instead="Send base64 or a url")


class Cacheable(Fields):
    """An object that a client may mark for caching. Chiasm caches every prompt anyway."""

    cache_control: Any = None


class FileSource(Fields):
    """A file's bytes, or its URL."""

    type: Annotated[Literal["base64", "url"], _NO_STORED_FILES]
    media_type: str = ""
    data: str = ""
    url: str = ""


class ImageBlock(Cacheable, FileOptions):
    """A text or a picture."""

    type: Literal["text", "image"]
    text: str = ""
    source: FileSource | None = None

    def parts(self) -> list[str | MediaPart]:
        return [self.text if self.type == "text" else self._file("Image")]

    def _file(self, sent_as: SentAs, filename: str = "") -> MediaPart:
        if self.source is None or self.source.type not in ("base64", "url"):
            raise invalid(
                f"A block of the type {self.type} needs a base64 or url source.", "messages"
            )
        source = self.source.url or f"data:;base64,{self.source.data}"
        return self.media(source, sent_as, "messages[].content[].", filename=filename)


class DocumentSource(FileSource):
    """A file, or a document's own text or blocks."""

    type: Annotated[Literal["base64", "url", "text", "content"], _NO_STORED_FILES]  # type: ignore[assignment]
    content: Annotated[str | list[ImageBlock], text_or(list[ImageBlock])] = ""


class MediaBlock(ImageBlock):
    """A text, a picture, a document or a video."""

    type: Literal["text", "image", "document", "video"]  # type: ignore[assignment]
    source: DocumentSource | None = None
    title: str = Field(default="", description="Of a document. The model reads it first.")
    context: str = Field(default="", description="Of a document. The model reads it next.")

    def parts(self) -> list[str | MediaPart]:
        if self.type != "document":
            return [self._file("Video")] if self.type == "video" else super().parts()
        heading = [f"{text}\n" for text in (self.title, self.context) if text]
        if self.source and self.source.type in ("text", "content"):
            content = _content(self.source.data or self.source.content)
            return [*heading, content] if isinstance(content, str) else [*heading, *content]
        return [*heading, self._file("File", self.title)]


MediaContent = Annotated[str | list[MediaBlock], text_or(list[MediaBlock])]


class ContentBlock(MediaBlock):
    """Any block of a message."""

    type: Literal[  # type: ignore[assignment]
        "text",
        "image",
        "document",
        "video",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
    ]
    thinking: str = ""
    signature: Any = None
    id: str = ""
    name: str = Field(default="", pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    input: Json = Field(default={})
    tool_use_id: str = ""
    content: MediaContent = ""
    is_error: bool = Field(default=False, description="Of a tool_result. The model is told.")

    def result(self) -> str | list[str | MediaPart]:
        """Chat templates have no field for a tool's failure, so the text says it."""
        content = _content(self.content)
        if not self.is_error:
            return content
        return _FAILED + content if isinstance(content, str) else [_FAILED, *content]


class AnthropicMessage(Fields):
    """One turn of the conversation."""

    role: Literal["system", "user", "assistant"]
    content: Annotated[str | list[ContentBlock], text_or(list[ContentBlock])]


class AnthropicTool(Cacheable):
    """A function that the model may call. Tools that Anthropic hosts are not supported."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class AnthropicToolChoice(Fields):
    """Whether the answer may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Fields):
    """Whether the model thinks. Without these, its chat template decides."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class SchemaFormat(Fields):
    """A schema for the answer."""

    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    """The settings of the answer."""

    effort: Effort | None = None
    format: SchemaFormat | None = None


class MessagesRequest(Decoding, Cacheable):
    """The body of a message."""

    model: str | None = None
    messages: list[AnthropicMessage] = Field(min_length=1)
    system: MediaContent = ""
    n: Literal[1] = 1
    stop_sequences: list[Phrase] = Field(default=[], max_length=32)
    stream: bool = False
    tools: list[AnthropicTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    chat_template_kwargs: Json = Field(default={}, description="Variables for the chat template.")


class _Anthropic(Dialect):
    """What both routes share: the body, and the shape of an error."""

    BODY = MessagesRequest

    def parse(self, data: Json) -> Request:
        body = checked(MessagesRequest, data)
        self.streamed = body.stream
        body.stop = body.stop_sequences or body.stop
        effort, variables = body.output_config.effort, body.chat_template_kwargs
        if body.thinking and body.thinking.type == "disabled":
            effort = "none"
        elif body.thinking:
            if "enable_thinking" in self.model.renderer.template.variables:
                variables = {"enable_thinking": True} | variables
            if body.thinking.budget_tokens is not None:
                body.thinking_token_budget = body.thinking.budget_tokens
        system = body.system
        if isinstance(system, list):
            system = [block for block in system if not block.text.startswith(_BILLING_BLOCK)]
        messages = [Message("system", _content(system))] if system else []
        messages += [turn for message in body.messages for turn in _turns(message)]
        is_prefill = messages[-1].role == "assistant" and not messages[-1].tool_calls
        conversation = Conversation(
            with_one_system_message(messages),
            list(map(_tool, body.tools)),
            _tool_choice(body.tool_choice),
            "continue" if is_prefill else "new turn",
            effort,
            variables,
        )
        wanted = body.output_config.format
        return Request(
            conversation,
            body,
            model=body.model,
            output_format=JsonFormat(wanted.schema_, strict=True) if wanted else None,
            sizing=body.mm_processor_kwargs.sizing(),
            unknown_fields=body.unknown_fields(),
        )

    @staticmethod
    def error_body(error: ChiasmError) -> Json:
        kind = _ERROR_TYPES.get(HTTP_STATUS[error.code], "api_error")
        fields = {"type": kind, "message": error.message, "code": error.code, "param": error.param}
        return {"type": "error", "error": fields}


class CountTokens(_Anthropic, PromptDialect):
    """The tokens in the prompt of such a message, with its pictures."""

    def reply(self, job: Job, max_model_len: int) -> Json:
        return {"input_tokens": job.prompt_tokens}


class Messages(_Anthropic, BlockDialect):
    """Anthropic's Messages API."""

    def whole(self, usage: Usage) -> Json:
        return self._message(usage) | self._ending() | {"content": list(map(_block, self.blocks))}

    def last_events(self, usage: Usage) -> bytes:
        ending = named_event("message_delta", delta=self._ending(), usage=_usage(usage))
        return ending + named_event("message_stop")

    def error_event(self, error: ChiasmError) -> bytes:
        return named_event("error", error=self.error_body(error)["error"])

    def _started(self, usage: Usage) -> bytes:
        return named_event("message_start", message=self._message(usage))

    def _opened(self, block: Block) -> bytes:
        return named_event("content_block_start", index=block.index, content_block=_block(block))

    def _grew(self, block: Block, text: str) -> bytes:
        kind, field = {
            "reasoning": ("thinking_delta", "thinking"),
            "text": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        delta = {"type": kind, field: text}
        return named_event("content_block_delta", index=block.index, delta=delta)

    def _closed(self, block: Block) -> bytes:
        return named_event("content_block_stop", index=block.index)

    def _message(self, usage: Usage) -> Json:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.job.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _ending(self) -> Json:
        assert self.last and self.last.finish_reason
        stop = self.last.stop_string
        reason = "stop_sequence" if stop else _STOP_REASONS[self.last.finish_reason]
        return {"stop_reason": reason, "stop_sequence": stop}


def _turns(message: AnthropicMessage) -> Iterator[Message]:
    """Templates want each tool result as a message of its own."""
    if isinstance(message.content, str):
        yield Message(message.role, message.content)
        return
    parts: list[str | MediaPart] = []
    thoughts, calls, results = [], [], 0
    for block in message.content:
        if block.type == "tool_result":
            results += 1
            yield Message("tool", block.result(), tool_call_id=block.tool_use_id)
        elif block.type == "tool_use":
            calls.append(ToolCall(block.id, block.name, json.dumps(block.input)))
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type != "redacted_thinking":
            parts.extend(block.parts())
    if parts or calls or not results:
        yield Message(message.role, parts, "\n".join(thoughts) if thoughts else None, calls)


def _content(given: str | Sequence[ImageBlock]) -> str | list[str | MediaPart]:
    return given if isinstance(given, str) else [p for block in given for p in block.parts()]


def _tool(tool: AnthropicTool) -> Tool:
    fields = {"name": tool.name, "description": tool.description, "strict": tool.strict}
    return Tool.of(checked(Function, fields | {"parameters": tool.input_schema}))


def _tool_choice(choice: AnthropicToolChoice) -> ToolChoice:
    if choice.type == "tool":
        return ToolChoice.named(choice.name)
    mode = "required" if choice.type == "any" else choice.type
    return ToolChoice(mode, parallel=not choice.disable_parallel_tool_use)


def _block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = json.loads(block.text)
    except (ValueError, RecursionError):  # it has just begun, or max_tokens cut it short
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(usage: Usage) -> Json:
    """Here `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
