"""`/v1/chat/completions`."""

import asyncio
import contextlib
import time

from chiasm.errors import ChiasmError, Code
from chiasm_gateway.chat import Chat, Usage
from chiasm_gateway.prompt import Prompt
from chiasm_gateway.rest.exchange import Exchange, json_response
from chiasm_gateway.rest.replies import DONE, ChatReply
from chiasm_gateway.rest.schema import ChatRequest, parse


class Completions:
    def __init__(self, chat: Chat, model_name: str) -> None:
        self._chat = chat
        self._model_name = model_name

    async def chat(self, exchange: Exchange, body: bytes) -> None:
        request, prompt = await asyncio.to_thread(self._prepare, body)
        prepare_s = time.monotonic() - exchange.began
        reply = ChatReply(self._model_name, self._chat.tokenizer, logprobs=request.logprobs)
        usage, kept = Usage(len(prompt.ids)), []
        answer = self._chat.answer(prompt, request.to_settings(), exchange.deadline)
        async with contextlib.aclosing(answer):
            async for delta in answer:
                usage.add(delta)
                if not request.stream:
                    kept.append(delta)
                    continue
                # Headers wait for the first token, so that an early failure gets a real status.
                if not exchange.streaming:
                    await exchange.start_events(_timing(prepare_s, usage))
                if chunk := reply.chunk(delta):
                    await exchange.write(chunk)
        if request.stream:
            last = reply.usage_chunk(usage) if request.stream_options.include_usage else b""
            await exchange.write(last + DONE, last=True)
        else:
            headers = _timing(prepare_s, usage)
            await exchange.reply(json_response(reply.whole(kept, usage), headers=headers))

    def _prepare(self, body: bytes) -> tuple[ChatRequest, Prompt]:
        request = parse(ChatRequest, body)
        name = self._model_name
        if request.model not in (None, name, name.rstrip("/").rpartition("/")[2]):
            message = f"There is no model {request.model!r:.200}. This server has: {name}."
            raise ChiasmError(Code.MODEL_NOT_FOUND, message, "model")
        return request, self._chat.prompts.build(request.to_messages())


def _timing(prepare_s: float, usage: Usage) -> dict[str, str]:
    times = usage.prefill
    stages = {
        "prepare": prepare_s,
        "queue": times.queue_s,
        "encode": times.encode_s,
        "prefill": times.prefill_s,
    }
    return {"server-timing": ", ".join(f"{n};dur={1e3 * s:.1f}" for n, s in stages.items())}
