"""More gateways in front of a running server's LLM service, and checks that API tests share."""

import contextlib
import functools
import re
from pathlib import Path

import grpc
import openai
import pytest

from chiasm.v1 import chat_pb2_grpc
from tests.support.servers import Gateway, eventually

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


@contextlib.contextmanager
def gateway_beside(server, model, *arguments, env=None):
    llm = f"--llm={server.address('llm')}"
    with Gateway("chiasm_gateway", model, llm, *arguments, env=env) as gateway:
        gateway.wait_until(lambda: "ready at" in gateway.log)
        yield gateway


@functools.cache
def grpc_address(gateway):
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
