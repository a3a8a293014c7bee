"""Gateways for tests, in a process of their own or in this one, and checks that API tests share."""

import asyncio
import contextlib
import functools
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import grpc
import httpx
import openai
import pytest
from llguidance import LLMatcher, LLTokenizer

from chiasm.core.media import Workers
from chiasm.options import CommonOptions, GatewayOptions
from chiasm.v1 import chat_pb2_grpc
from tests.support.ports import free_port
from tests.support.servers import Chatting, Gateway, eventually

SHARED = Path(__file__).parents[3] / "shared"
END = 2043  # <|im_end|> of the tiny model

# The tools syntax of Hermes and Qwen.
TOOLS_TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}
Call as <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{% if part.type == 'text' %}{{ part.text }}{% else %}<IMG_CONTEXT>{% endif %}{% endfor %}{% endif %}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>{% endfor %}<|im_start|>assistant{{ flavour }}
"""

# Thinking, and the tools syntax of Qwen3.5.
THINKING_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }} Call as <tool_call><function=NAME><parameter=NAME>.<|im_end|>{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{% if part.type == 'text' %}{{ part.text }}{% else %}<IMG_CONTEXT>{% endif %}{% endfor %}{% endif %}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}{% endif %}
"""


@contextlib.contextmanager
def gateway_beside(server, model, *arguments, env=None):
    llm = f"--llm={server.address('llm')}"
    with Gateway("chiasm_gateway", model, llm, *arguments, env=env) as gateway:
        gateway.wait_until(lambda: "ready at" in gateway.log)
        yield gateway


@functools.cache
def _background_loop():
    """One for all, since gRPC's asyncio API does not share its threads well between loops."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def in_background(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _background_loop())


class InProcess(Chatting):
    """The clients of a gateway that runs in this process."""

    def __init__(self):
        self.port, self.grpc_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        trust = {"trust_env": False, "verify": False, "timeout": 120}
        self.http = httpx.Client(base_url=self.url, **trust)

    @functools.cached_property
    def client(self):
        url = f"{self.url}/v1"
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=self.http)


@contextlib.contextmanager
def gateway_in_process(model, llm_address, *, lora_modules=None, **options):
    """Starts in a small part of the time that a process takes. Its log goes to `caplog`."""
    from chiasm_gateway.service import serve

    gateway = InProcess()
    own = GatewayOptions(port=gateway.port, grpc_port=gateway.grpc_port, **options)

    async def start():
        common = CommonOptions(drain_timeout=1, lora_modules=lora_modules)
        return asyncio.ensure_future(serve(str(model), llm_address, None, common, own))

    async def stop():
        serving.cancel()
        await serving

    def ready():
        # A gateway that fails to start leaves its port open, with nobody to answer.
        with contextlib.suppress(httpx.TransportError):
            return gateway.http.get("/health", timeout=0.5).is_success

    serving = in_background(start()).result()
    try:
        eventually(lambda: serving.done() or ready(), timeout_s=120)
        assert not serving.done()
        yield gateway
    finally:
        in_background(stop()).result(60)
        gateway.http.close()


@functools.cache
def grpc_address(gateway):
    if isinstance(gateway, InProcess):
        return f"127.0.0.1:{gateway.grpc_port}"
    found = eventually(lambda: re.search(r"gRPC on port (\d+)", gateway.log))
    return f"127.0.0.1:{found[1]}"


def chat_stub(gateway):
    options = [("grpc.enable_http_proxy", 0)]
    return chat_pb2_grpc.ChatServiceStub(grpc.insecure_channel(grpc_address(gateway), options))


def refusal(server, messages, **options):
    """The status, code and message of a chat request that must fail."""
    with pytest.raises(openai.APIStatusError) as caught:
        server.chat(messages, **options)
    assert set(caught.value.body) == {"message", "type", "param", "code"}
    return caught.value.status_code, caught.value.code, caught.value.body["message"]


def ask(server, messages, **fields):
    """As `server.chat`, with any fields of the body, and with token ids in the reply."""
    stream = fields.pop("stream", False)
    return server.chat(messages, stream=stream, extra_body={"return_token_ids": True} | fields)


def prompt_ids(server, messages, **fields):
    return ask(server, messages, max_tokens=1, **fields).prompt_token_ids


def spelled(reference, ids):
    return reference.processor.tokenizer.decode(ids)


def prepared(model, request):
    """The job for a request, with no server. `model` is a `ServedModel`."""
    from chiasm_gateway.backend.llm_client import ContextLimit
    from chiasm_gateway.generation.preparer import Preparer
    from chiasm_gateway.generation.request import Tenant
    from chiasm_gateway.media.sources import SourcePolicy
    from chiasm_gateway.memory import Memory

    llm, memory = (
        SimpleNamespace(context_limit=lambda most: ContextLimit(most, "")),
        Memory(1 << 30),
    )
    preparer = Preparer(model, llm, SourcePolicy(GatewayOptions()), memory, Workers())
    with memory.account() as account:
        return in_background(preparer.prepare(lambda: request, 0, Tenant(), account)).result()


def sampled_text(grammar, rng):
    """A text that the grammar allows, chosen byte by byte."""
    matcher, text = LLMatcher(LLTokenizer("byte"), grammar, log_level=0), bytearray()
    while not matcher.is_accepting():
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        assert not matcher.is_error(), matcher.get_error()
        text.append(rng.choice([byte for byte in range(256) if mask >> byte & 1]))
        matcher.consume_token(text[-1])
    return text.decode()
