"""`/v1/responses`. Nothing is stored, so each request brings the whole conversation."""

import itertools
import secrets
import time
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.core.limits import MAX_GRAMMAR_BYTES
from chiasm_gateway.api.http.blocks import Block, BlockDialect
from chiasm_gateway.api.http.dialect import named_event, to_json
from chiasm_gateway.api.openai.schema import JsonSchema, ResponseFormat
from chiasm_gateway.generation.job import Job, Usage
from chiasm_gateway.generation.request import Decoding, Request
from chiasm_gateway.media.parts import FileOptions, MediaPart, SentAs
from chiasm_gateway.media.sizing import (
    Detail,
    ProcessorOptions,
    detail_sizing,
)
from chiasm_gateway.prompting.conversation import (
    MAX_TOOLS,
    Conversation,
    Effort,
    Function,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    with_one_system_message,
)
from chiasm_gateway.validation import Fields, Json, checked, refusing, text_or

_STATELESS = "Chiasm stores nothing. Send the earlier input and output items in input."
_UNSUPPORTED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": "Chiasm stores no prompts. Send the text in instructions.",
    "background": "Leave it out, and wait for the reply or stream it.",
    "moderation": "Leave it out.",
    "top_logprobs": "Use /v1/chat/completions for log-probabilities.",
}
_PART_PATH = "input[].content[]."
# The types of part that bring a file, each with the fields that may hold it.
_FILE_PARTS: dict[str, tuple[SentAs, list[str]]] = {
    "input_image": ("Image", ["image_url"]),
    "input_file": ("File", ["file_data", "file_url"]),
    "input_video": ("Video", ["video_url"]),
}


class InputPart(FileOptions):
    """A text, a picture, a document or a video."""

    type: Annotated[
        Literal[
            "input_text",
            "output_text",
            "reasoning_text",
            "refusal",
            "input_image",
            "input_file",
            "input_video",
        ],
        refusing("input_audio", instead="Send input_text, input_image, input_file or input_video"),
    ]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str = ""
    video_url: str | None = None
    detail: Detail = "auto"
    annotations: Any = None
    logprobs: Any = None

    def content(self) -> str | MediaPart:
        if self.type not in _FILE_PARTS:
            return self.text or self.refusal
        sent_as, fields = _FILE_PARTS[self.type]
        given = [source for name in fields if (source := getattr(self, name)) is not None]
        if not given:
            message = f"An {self.type} needs its {' or '.join(fields)}: Chiasm stores no files."
            raise invalid(message, "input")
        detail = detail_sizing(_PART_PATH + "detail", self.detail)
        return self.media(given[0], sent_as, _PART_PATH, filename=self.filename, fallback=detail)


Content = Annotated[str | list[InputPart], text_or(list[InputPart])]


class SummaryPart(Fields):
    """A paragraph of what the model thought."""

    type: Literal["summary_text"]
    text: str


class InputItem(Fields):
    """A message, or an earlier output item, or a function's result."""

    type: Annotated[
        Literal["message", "reasoning", "function_call", "function_call_output"],
        refusing("item_reference", instead="Chiasm stores nothing, so send the item itself"),
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    call_id: str = ""
    name: str = Field(default="", pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    arguments: str = ""
    output: Content = ""
    id: Any = None
    status: Any = None
    summary: list[SummaryPart] = Field(
        default=[], description="Stands for a reasoning item's content, if it has none."
    )


class ResponseTool(Function):
    """A function that the model may call."""

    type: Literal["function"]


class ResponseToolChoice(Fields):
    """One named function, or a subset of the tools."""

    type: Literal["function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS)


class TextFormat(JsonSchema):
    """What the answer must follow."""

    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Fields):
    """The settings of the answer's text."""

    format: TextFormat = TextFormat()


class ReasoningOptions(Fields):
    """The settings of the model's thinking."""

    effort: Effort | None = None


class ResponsesRequest(Decoding):
    """The body of a response."""

    model: str | None = None
    input: Annotated[str | list[InputItem], text_or(list[InputItem])]
    instructions: str | None = None
    n: Literal[1] = 1
    max_output_tokens: int | None = Field(default=None, ge=1)
    stream: bool = False
    store: bool = Field(default=False, description="Nothing is ever stored.")
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | ResponseToolChoice,
        text_or(ResponseToolChoice, Literal["none", "auto", "required"]),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    chat_template_kwargs: Json = Field(default={}, description="Variables for the chat template.")


class Responses(BlockDialect):
    """OpenAI's Responses API, without stored state or hosted tools."""

    BODY = ResponsesRequest

    def parse(self, data: Json) -> Request:
        _refuse_unsupported(data)
        body = checked(ResponsesRequest, data)
        if body.max_output_tokens:
            body.max_tokens = body.max_output_tokens
        if body.truncation == "auto":
            body.truncate_prompt_tokens = body.truncate_prompt_tokens or -1
        self.streamed = body.stream
        self._echoed = _echoed(body, data)
        wanted = body.text.format
        conversation = Conversation(
            _messages(body),
            [Tool.of(tool) for tool in body.tools],
            _tool_choice(body),
            reasoning_effort=body.reasoning.effort,
            variables=body.chat_template_kwargs,
        )
        return Request(
            conversation,
            body,
            model=body.model,
            output_format=ResponseFormat(type=wanted.type, json_schema=wanted).output_format(),
            sizing=body.mm_processor_kwargs.sizing(),
            unknown_fields=body.unknown_fields() | ({"store": None} if body.store else {}),
        )

    def begin(self, job: Job) -> None:
        super().begin(job)
        self._id, self._created_at = secrets.token_hex(12), int(time.time())
        self._sequence = itertools.count()

    def whole(self, usage: Usage) -> Json:
        cut = self._is_cut()
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def last_events(self, usage: Usage) -> bytes:
        response = self.whole(usage)
        return self._event(f"response.{response['status']}", response=response)

    def error_event(self, error: ChiasmError) -> bytes:
        # OpenAI's SDKs raise on the key `error`, and its reference documents the other fields.
        fields = {"code": error.code, "message": error.message, "param": error.param}
        return self._event("error", **fields, **self.error_body(error))

    def _started(self, usage: Usage) -> bytes:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return b"".join(self._event(kind, response=response) for kind in kinds)

    def _opened(self, block: Block) -> bytes:
        item = self._item(block, done=False)
        events = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            events += self._block_event("content_part.added", block, part=_part(block))
        return events

    def _grew(self, block: Block, text: str) -> bytes:
        return self._text_event("delta", block, {"delta": text})

    def _closed(self, block: Block) -> bytes:
        if block.kind == "call":
            events = self._text_event("done", block, {"arguments": block.text, "name": block.name})
        else:
            events = self._text_event("done", block, {"text": block.text})
            events += self._block_event("content_part.done", block, part=_part(block))
        item = self._item(block, done=True)
        return events + self._event(
            "response.output_item.done", output_index=block.index, item=item
        )

    def _text_event(self, stage: str, block: Block, fields: Json) -> bytes:
        kinds = {"reasoning": "reasoning_text", "text": "output_text"}
        kind = kinds.get(block.kind, "function_call_arguments")
        fields |= {"logprobs": []} if block.kind == "text" else {}
        return self._block_event(f"{kind}.{stage}", block, **fields)

    def _block_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        fields |= {"item_id": self._item_id(block), "output_index": block.index}
        fields |= {} if block.kind == "call" else {"content_index": 0}
        return self._event(f"response.{kind}", **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(kind, sequence_number=next(self._sequence), **fields)

    def _response(self, status: str) -> Json:
        return self._echoed | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self.job.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "temperature": self.job.sampling.temperature,
            "top_p": self.job.sampling.top_p,
        }

    def _item(self, block: Block, *, done: bool) -> Json:
        cut = self._is_cut() and block is self.blocks[-1]
        status = "in_progress" if not done else "incomplete" if cut else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        item["content"] = [_part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._id}{block.index}"

    def _is_cut(self) -> bool:
        return self.last is not None and self.last.finish_reason in ("length", "repetition")


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _refuse_unsupported(data: Json) -> None:
    for name, instead in _UNSUPPORTED.items():
        if data.pop(name, None):
            raise invalid(f"{name} is not supported. {instead}", name)
    for tool in data["tools"] if isinstance(data.get("tools"), list) else ():
        if isinstance(tool, dict) and tool.get("type", "function") != "function":
            kind = f"{tool['type']!s:.50}"
            instead = "Offer it as a function, and run that in your own code."
            raise invalid(f"Tools of the type {kind} are not supported. {instead}", "tools")


def _echoed(body: ResponsesRequest, data: Json) -> Json:
    """The settings that a response repeats."""
    defaults: Json = {"tools": [], "tool_choice": "auto", "text": {"format": {"type": "text"}}}
    echoed = {name: data.get(name) or default for name, default in defaults.items()}
    echoed["parallel_tool_calls"] = body.parallel_tool_calls
    try:
        size = len(to_json(echoed))
    except UnicodeError:
        raise invalid("The request holds a lone surrogate, which is not Unicode.") from None
    if size > 4 * MAX_GRAMMAR_BYTES:
        message = f"tools and text have over {4 * MAX_GRAMMAR_BYTES} bytes together."
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message, "tools")
    return echoed


def _messages(body: ResponsesRequest) -> list[Message]:
    messages = [Message("system", body.instructions)] if body.instructions else []
    items = (
        [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    )
    if not items:
        raise invalid("input is empty.", "input")
    for item in items:
        if item.type == "function_call_output":
            messages.append(Message("tool", _content(item.output), tool_call_id=item.call_id))
        elif item.type == "message" and item.role != "assistant":
            if item.role is None:
                raise invalid("A message in input needs a role.", "input")
            messages.append(
                Message("user" if item.role == "user" else "system", _content(item.content))
            )
        else:
            # The items of one output are one turn: reasoning, then text, then calls.
            last = messages[-1] if messages and messages[-1].role == "assistant" else None
            joins = last and (item.type == "function_call" or not (last.content or last.tool_calls))
            messages.append(_with_item(messages.pop() if joins else Message("assistant", ""), item))
    return with_one_system_message(messages)


def _with_item(turn: Message, item: InputItem) -> Message:
    if item.type == "function_call":
        call = ToolCall(item.call_id, item.name, item.arguments)
        return replace(turn, tool_calls=[*turn.tool_calls, call])
    content = _content(item.content)
    if item.type == "reasoning":
        texts = [content] if isinstance(content, str) else content
        thought = "".join(text for text in texts if isinstance(text, str))
        thoughts = [turn.reasoning, *([thought] if thought else (p.text for p in item.summary))]
        return replace(turn, reasoning="\n\n".join(filter(None, thoughts)))
    return replace(turn, content=content)


def _content(given: str | list[InputPart]) -> str | list[str | MediaPart]:
    return given if isinstance(given, str) else [part.content() for part in given]


def _tool_choice(body: ResponsesRequest) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=parallel)
    if choice.type == "function":
        return ToolChoice.named(choice.name)
    return ToolChoice(choice.mode, [tool.name for tool in choice.tools], parallel)
