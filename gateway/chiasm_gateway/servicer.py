"""`ChatService` over `Jobs`. A request becomes the body that a REST client would have sent."""

import contextlib
import json
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
import msgspec
from google.protobuf.message import DecodeError, Message

from chiasm.core.errors import ChiasmError, invalid
from chiasm.models.checkpoint import Identity
from chiasm.observe.origin import REQUEST_ID, Origin
from chiasm.transport import codec
from chiasm.transport.rpc import Server
from chiasm.v1 import chat_pb2
from chiasm_gateway.chat import Delta, Usage
from chiasm_gateway.jobs import Job, Jobs, bounded
from chiasm_gateway.keys import ApiKeys
from chiasm_gateway.records import Record, Records
from chiasm_gateway.schema import ChatRequest, Json

SERVICE = "chiasm.v1.ChatService"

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
        given = str(dict(details.invocation_metadata).get("authorization", ""))
        is_open = details.method.startswith(("/grpc.health.", "/grpc.reflection."))
        if is_open or not (refusal := self.keys.refusal(given.encode(errors="replace"))):
            return await continuation(details)

        async def refuse(requests: Any, context: Any) -> Any:
            self._records.refused("gRPC", await _identify(context), refusal)
            await codec.abort(context, refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)


class Servicer:
    """Takes messages as bytes, to parse them in a thread and to name a corrupt one as such."""

    def __init__(
        self, server: Server, jobs: Jobs, records: Records, identity: Identity, timeout_s: float
    ) -> None:
        self._records = records
        self._jobs = jobs
        self._identity = identity
        self._timeout_s = timeout_s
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
            limits = self._jobs.chat.llm.limits()
        except ChiasmError as error:
            await codec.abort(context, error)
        model = codec.identity_to_message(self._identity)
        model.name = self._jobs.model_name
        return chat_pb2.ChatServiceInfoResponse(model=model, max_model_len=limits.max_model_len)

    async def _chat(self, request: bytes, context: _Context) -> None:
        remaining_s = context.time_remaining()
        timeout_s = self._timeout_s if remaining_s is None else min(self._timeout_s, remaining_s)
        deadline = time.monotonic() + timeout_s
        try:
            with self._records.keep("Chat", await _identify(context)) as record:
                async with bounded(timeout_s):
                    with self._jobs.capacity.share() as hold:
                        hold(len(request))
                        job = await self._jobs.prepare(ChatRequest, partial(_body, request), hold)
                        await self._stream(job, record, deadline, context)
        except ChiasmError as error:
            await codec.abort(context, error)

    async def _stream(self, job: Job, record: Record, deadline: float, context: _Context) -> None:
        usage = record.prepared(job)
        # A write fails in this way when the client has just left.
        with contextlib.suppress(grpc.aio.InternalError):
            async with contextlib.aclosing(self._jobs.answers(job, deadline)) as answers:
                async for delta in answers:
                    usage.add(delta)
                    await context.write(_response(delta))
            record.outcome = "ok"
            await context.write(chat_pb2.ChatResponse(usage=_usage(usage)))


async def _identify(context: _Context) -> Origin:
    """Tells the client its request's id."""
    origin = Origin.of_metadata(context.invocation_metadata())
    with contextlib.suppress(grpc.aio.InternalError):  # the client has left
        await context.send_initial_metadata(((REQUEST_ID, origin.request_id),))
    return origin


def _body(data: bytes) -> Json:
    try:
        request = chat_pb2.ChatRequest.FromString(data)
    except DecodeError as error:
        raise invalid(f"The request is corrupt: {error}.") from None
    body = _fields(request)
    body["logit_bias"] = {str(token): bias for token, bias in request.logit_bias.items()}
    body["logprobs"] = request.HasField("top_logprobs")
    body["messages"] = [
        _fields(message)
        | {
            "content": list(map(_part, message.content)),
            "tool_calls": [{"id": c.id, "function": _fields(c)} for c in message.tool_calls],
        }
        for message in request.messages
    ]
    body["tools"] = [_tool(tool, f"tools[{n}].parameters") for n, tool in enumerate(request.tools)]
    if request.tool_choice not in ("", "none", "auto", "required"):
        body["tool_choice"] = {"type": "function", "function": {"name": request.tool_choice}}
    if request.HasField("json_schema"):
        schema = {"schema": _json(request.json_schema, "json_schema"), "strict": True}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif request.HasField("regex"):
        body["response_format"] = {"type": "regex_schema", "regex_schema": request.regex}
    body["chat_template_kwargs"] = _json(request.chat_template_kwargs, "chat_template_kwargs")
    return body


def _fields(message: Message) -> Json:
    """Those that are set, which have the same names in REST."""
    return {f.name: list(value) if f.is_repeated else value for f, value in message.ListFields()}


def _part(part: chat_pb2.Part) -> Json:
    if not part.HasField("image"):
        return {"type": "text"} | _fields(part)
    image = _fields(part.image)
    return {"type": "image_url", "image_url": {"url": image.pop("data", None)} | image}


def _tool(tool: chat_pb2.Tool, param: str) -> Json:
    function = _fields(tool) | {"parameters": _json(tool.parameters, param)}
    return {"type": "function", "function": function}


def _json(text: str, param: str) -> Any:
    try:
        return json.loads(text) if text else None
    except ValueError as error:
        raise invalid(f"{param} is not valid JSON: {error}.", param) from None


def _response(delta: Delta) -> chat_pb2.ChatResponse:
    response = chat_pb2.ChatResponse(
        index=delta.index,
        text=delta.text,
        token_ids=[token.id for token in delta.tokens],
        finish_reason=delta.finish_reason,
    )
    for token in delta.tokens:
        if token.logprobs:
            response.logprobs.add(**msgspec.structs.asdict(token.logprobs))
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
    )
