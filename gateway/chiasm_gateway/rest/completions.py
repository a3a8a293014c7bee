"""`/v1/chat/completions` and `/v1/completions`."""

import contextlib
import json

import msgspec

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm_gateway.jobs import Jobs, Request
from chiasm_gateway.records import Record
from chiasm_gateway.rest.exchange import Exchange, json_response
from chiasm_gateway.rest.replies import DONE, ChatReply, TextReply
from chiasm_gateway.schema import ChatRequest, Json

# A body of tiny values takes tens of times its size once parsed. Only a large one is counted.
_UNCOUNTED_BYTES = 8 << 20
_MAX_VALUES = 2_000_000


async def complete(jobs: Jobs, kind: type[Request], exchange: Exchange) -> None:
    job = await jobs.prepare(kind, lambda: _parse(exchange.take_body()), exchange.hold)
    record, request = exchange.record, job.request
    shape = ChatReply if kind is ChatRequest else TextReply
    reply = shape(job, jobs.model_name, jobs.chat.tokenizer)
    usage, kept = record.prepared(job), []
    async with contextlib.aclosing(jobs.answers(job, exchange.deadline)) as answers:
        async for delta in answers:
            usage.add(delta)
            if not request.stream:
                kept.append(delta)
                continue
            # Headers wait for the first token, so that an early failure gets a real status.
            if not exchange.streaming:
                await exchange.start_events(_timing(record))
            if chunk := reply.chunk(delta):
                await exchange.write(chunk)
    record.outcome = "ok"
    if request.stream:
        last = reply.usage_chunk(usage) if request.stream_options.include_usage else b""
        await exchange.write(last + DONE, last=True)
    else:
        await exchange.reply(json_response(reply.whole(kept, usage), headers=_timing(record)))


def _parse(body: bytes) -> Json:
    if len(body) > _UNCOUNTED_BYTES and sum(map(body.count, b",[{")) > _MAX_VALUES:
        raise ChiasmError(Code.REQUEST_TOO_LARGE, f"The body has over {_MAX_VALUES} JSON values.")
    try:
        data = _loads(body)
    except ValueError as error:
        raise invalid(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise invalid("The body must be a JSON object.")
    return data


def _loads(body: bytes) -> object:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError):
        # Slower on base64, but it reads NaN and lone surrogates, whose field an error can name.
        return json.loads(body)


def _timing(record: Record) -> dict[str, str]:
    stages = record.stages_s()
    stages["first_token"] = sum(stages.values())
    return {"server-timing": ", ".join(f"{n};dur={1e3 * s:.1f}" for n, s in stages.items())}
