"""The gRPC dialect: `ChatService` of chat.proto."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import grpc
import msgspec
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as ProtoMessage

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.core.limits import MAX_PREDICTION_TOKENS, MAX_TEXT_CHARACTERS
from chiasm.models.checkpoint import Identity
from chiasm.observe.origin import REQUEST_ID, Origin
from chiasm.transport import codec
from chiasm.transport.rpc import Server
from chiasm.v1 import chat_pb2
from chiasm_gateway.api import ignored
from chiasm_gateway.api.auth import ApiKeys, Quota
from chiasm_gateway.api.handling import Gateway, Handling
from chiasm_gateway.api.records import Records
from chiasm_gateway.generation.job import Delta, Job, Usage
from chiasm_gateway.generation.request import Decoding, Request, Scoring, TopLogprobs
from chiasm_gateway.media.parts import FileOptions, MediaPart, SentAs
from chiasm_gateway.media.sizing import ImageSize
from chiasm_gateway.prompting.conversation import (
    MAX_TOOLS,
    Conversation,
    Function,
    JsonFormat,
    Message,
    OutputFormat,
    RegexFormat,
    Role,
    TemplateSettings,
    Tool,
    ToolCall,
    ToolChoice,
    ToolName,
)
from chiasm_gateway.validation import Checked, Fields, Json, checked, json_object

SERVICE = "chiasm.v1.ChatService"
# Two bytes can encode a message or a part, which takes hundreds once it is parsed.
_MAX_ITEMS = 100_000
_BYTES_PER_ITEM = 1024
_SENT_AS: dict[str, SentAs] = {"image": "Image", "file": "File", "video": "Video"}

_Context = grpc.aio.ServicerContext[Any, Any]


class KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses a call by its metadata, before its message is read."""

    def __init__(self, keys: ApiKeys, records: Records) -> None:
        self.keys = keys
        self._records = records

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        try:
            if not details.method.startswith(("/grpc.health.", "/grpc.reflection.")):
                _authenticate(self.keys, details.invocation_metadata)
        except ChiasmError as error:
            refusal = error
        else:
            return await continuation(details)

        async def refuse(requests: Any, context: Any) -> Any:
            self._records.refused("gRPC", await _identify(context), refusal)
            await codec.abort(context, refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)


class Servicer:
    """The service's methods. They take bytes, so that messages are parsed in a thread."""

    def __init__(self, server: Server, gateway: Gateway, keys: ApiKeys, identity: Identity) -> None:
        self._gateway = gateway
        self._keys = keys
        self._identity = identity
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Info": grpc.unary_unary_rpc_method_handler(
                self._info, None, chat_pb2.ChatServiceInfoResponse.SerializeToString
            ),
            "Chat": grpc.unary_stream_rpc_method_handler(
                self._chat, None, chat_pb2.ChatResponse.SerializeToString
            ),
        }
        server.grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, handlers)]
        )

    async def _info(self, request: bytes, context: _Context) -> chat_pb2.ChatServiceInfoResponse:
        await _identify(context)
        try:
            limits = self._gateway.llm.limits()
        except ChiasmError as error:
            await codec.abort(context, error)
        model = codec.identity_to_message(self._identity)
        model.name = self._gateway.model.names[0]
        return chat_pb2.ChatServiceInfoResponse(model=model, max_model_len=limits.max_model_len)

    async def _chat(self, data: bytes, context: _Context) -> None:
        origin = await _identify(context)
        try:
            quota = _authenticate(self._keys, context.invocation_metadata())
            handle = self._gateway.handle("Chat", origin, quota, context.time_remaining())
            async with handle as handling:
                handling.account.charge(len(data))
                parsing_bytes = 8 * len(data) + min(len(data) // 2, _MAX_ITEMS) * _BYTES_PER_ITEM
                job = await handling.prepare(lambda: _request(data), parsing_bytes)
                await _stream(handling, job, context)
        except ChiasmError as error:
            await codec.abort(context, error)


async def _stream(handling: Handling, job: Job, context: _Context) -> None:
    deltas, usage = handling.answer(job)
    if handling.ignored_fields:
        context.set_trailing_metadata(((ignored.HEADER, handling.ignored_fields),))
    # A write fails in this way when the client has just left.
    with contextlib.suppress(grpc.aio.InternalError):
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                usage.add(delta)
                await context.write(_response(delta))
        handling.record.outcome = "ok"
        await context.write(chat_pb2.ChatResponse(usage=_usage(usage)))


def _authenticate(keys: ApiKeys, metadata: Any) -> Quota:
    given = str(dict(metadata or ()).get("authorization", ""))
    return keys.authenticate(given.encode(errors="replace"))


async def _identify(context: _Context) -> Origin:
    """Tells the client its request's id."""
    origin = Origin.of_metadata(context.invocation_metadata())
    with contextlib.suppress(grpc.aio.InternalError):  # the client has left
        await context.send_initial_metadata(((REQUEST_ID, origin.request_id),))
    return origin


class _Logprobs(Scoring):
    """The fields of `ChatRequest` that ask for log-probabilities."""

    top_logprobs: TopLogprobs | None = None


class _Role(Fields):
    """The values of `ChatMessage.role`."""

    role: Literal[Role, "developer"]


class _Name(Fields):
    """The values of `ToolCall.name`."""

    name: ToolName


def _request(data: bytes) -> Request:
    try:
        given = chat_pb2.ChatRequest.FromString(data)
    except DecodeError as error:
        raise invalid(f"The request is corrupt: {error}.") from None
    _check_counts(given)
    settings, wanted = _checked_fields(TemplateSettings, given), _checked_fields(_Logprobs, given)
    conversation = Conversation(
        [_message(message, f"messages[{n}]") for n, message in enumerate(given.messages)],
        [_tool(tool, f"tools[{n}]") for n, tool in enumerate(given.tools)],
        _tool_choice(given),
        settings.ending(),
        settings.reasoning_effort,
        _json(given.chat_template_kwargs, "chat_template_kwargs") or {},
    )
    return Request(
        conversation,
        _checked_fields(Decoding, given),
        model=given.model or None,
        top_logprobs=wanted.top_logprobs,
        logprob_token_ids=wanted.logprob_token_ids,
        prompt_logprobs=wanted.prompt_logprobs,
        output_format=_output_format(given),
        prediction=_prediction(given.prediction),
        sizing=_checked_fields(ImageSize, given).sizing(""),
    )


def _check_counts(given: chat_pb2.ChatRequest) -> None:
    if not given.messages:
        raise invalid("messages: There must be at least one.", "messages")
    if len(given.tools) > MAX_TOOLS:
        raise invalid(f"tools: There may be at most {MAX_TOOLS}.", "tools")
    items = len(given.messages) + len(given.stop) + len(given.bad_words)
    items += len(given.stop_token_ids) + len(given.logit_bias) + len(given.logprob_token_ids)
    if items <= _MAX_ITEMS:
        items += sum(len(message.content) + len(message.tool_calls) for message in given.messages)
    if items > _MAX_ITEMS:
        message = f"The request has over {_MAX_ITEMS} messages, parts and other list items."
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message)


def _checked_fields(kind: type[Checked], message: ProtoMessage, prefix: str = "") -> Checked:
    """Checks those of the message's fields that are set, and that `kind` has too."""
    fields: Json = {}
    for field, value in message.ListFields():
        if field.name not in kind.model_fields:
            continue
        if isinstance(value, ProtoMessage):
            fields[field.name] = {inner.name: item for inner, item in value.ListFields()}
        else:
            is_map = field.message_type is not None
            fields[field.name] = (
                dict(value) if is_map else list(value) if field.is_repeated else value
            )
    return checked(kind, fields, prefix)


def _message(message: chat_pb2.ChatMessage, path: str) -> Message:
    role = _checked_fields(_Role, message, path).role
    calls = [
        ToolCall(c.id, _checked_fields(_Name, c, f"{path}.tool_calls[{n}]").name, c.arguments)
        for n, c in enumerate(message.tool_calls)
    ]
    return Message(
        "system" if role == "developer" else role,
        [_part(part, f"{path}.content[{n}]") for n, part in enumerate(message.content)],
        message.reasoning_content if message.HasField("reasoning_content") else None,
        calls,
        message.tool_call_id,
    )


def _part(part: chat_pb2.Part, path: str) -> str | MediaPart:
    if part.HasField("text"):
        return part.text
    kind = part.WhichOneof("kind") or "image"
    file: chat_pb2.ChatImage = getattr(part, kind)
    if not (source := file.WhichOneof("source")):
        raise invalid(f"{path}: A part needs a text, or a file with data or a url.", path)
    options = _checked_fields(FileOptions, file, f"{path}.{kind}")
    prefix = f"messages[].content[].{kind}."
    return options.media(getattr(file, source), _SENT_AS[kind], prefix, filename=file.filename)


def _tool(tool: chat_pb2.Tool, path: str) -> Tool:
    fields = {field.name: value for field, value in tool.ListFields()}
    fields["parameters"] = _json(tool.parameters, f"{path}.parameters")
    return Tool.of(checked(Function, fields, path))


def _tool_choice(given: chat_pb2.ChatRequest) -> ToolChoice:
    parallel = given.parallel_tool_calls or not given.HasField("parallel_tool_calls")
    match given.tool_choice:
        case "" | "auto":
            return ToolChoice("auto", parallel=parallel)
        case "none":
            return ToolChoice("none")
        case "required":
            return ToolChoice("required", parallel=parallel)
        case name:
            return ToolChoice.named(name)


def _output_format(given: chat_pb2.ChatRequest) -> OutputFormat | None:
    if given.HasField("json_schema"):
        return JsonFormat(_json(given.json_schema, "json_schema") or {}, strict=True)
    return RegexFormat(given.regex) if given.HasField("regex") else None


def _prediction(given: chat_pb2.ChatPrediction) -> str | list[int]:
    if given.content and given.token_ids:
        raise invalid("prediction: it needs either content or token_ids.", "prediction")
    return given.content or given.token_ids[:MAX_PREDICTION_TOKENS]


def _json(text: str, param: str) -> Json | None:
    if len(text) > MAX_TEXT_CHARACTERS:
        message = f"{param} has over {MAX_TEXT_CHARACTERS} characters."
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message, param)
    return json_object(text, param, param) if text else None


def _response(delta: Delta) -> chat_pb2.ChatResponse:
    response = chat_pb2.ChatResponse(
        index=delta.index,
        text=delta.text,
        reasoning_content=delta.reasoning,
        token_ids=[token.id for token in delta.tokens],
        finish_reason=delta.finish_reason,
    )
    for token in delta.tokens:
        if token.logprobs:
            response.logprobs.add(**msgspec.structs.asdict(token.logprobs))
    for token_id, found in delta.prompt_scores:
        logprobs = msgspec.structs.asdict(found) if found else None
        response.prompt_logprobs.add(token_id=token_id, logprobs=logprobs)
    for call in delta.calls:
        response.tool_calls.add(
            index=call.index, id=call.id, name=call.name, arguments=call.arguments
        )
    return response


def _usage(usage: Usage) -> chat_pb2.Usage:
    return chat_pb2.Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        cached_tokens=usage.cached_tokens,
        image_tokens=usage.image_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        image_sizes=usage.image_sizes,
        accepted_prediction_tokens=usage.accepted_prediction_tokens,
        rejected_prediction_tokens=usage.rejected_prediction_tokens,
    )
