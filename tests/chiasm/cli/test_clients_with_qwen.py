"""`ask`, `batch` and `pipeline()` on a reasoning model that takes pictures at their own size."""

import json
import subprocess
import sys
from unittest import mock

import pytest

import chiasm
from chiasm.lmdeploy_compat.answers import joined
from tests.support.pictures import picture, user
from tests.support.servers import CPU_FLOAT32, serving

# Like Qwen3.5's own, it opens the reasoning in the prompt unless that is turned off.
TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{%- if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>
{%- endif %}{% endfor %}{% endif %}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>{% if enable_thinking is false %}</think>{% endif %}"""
MAX_PIXELS = 128 * 128
FLAGS = ["--max-tokens=10", "--thinking-token-budget=3", f"--max-pixels={MAX_PIXELS}"]
FIELDS = {"thinking_token_budget": 3, "mm_processor_kwargs": {"max_pixels": MAX_PIXELS}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    picture(0).save(folder / "a.png")
    (folder / ".template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def qwen(write_checkpoint, folder):
    template = f"--chat-template={folder}/.template.jinja"
    with serving(write_checkpoint("tiny-qwen3.5"), *CPU_FLOAT32, template) as server:
        yield server


@pytest.fixture(scope="module")
def expected(qwen):
    """The reasoning, the answer and the prompt's length, through the OpenAI client."""
    asked = [user(picture(0), "What?")]
    reply = qwen.chat(asked, max_tokens=10, extra_body=FIELDS | {"ignore_eos": False})
    message = reply.choices[0].message
    assert message.reasoning_content and message.content
    assert reply.usage.prompt_tokens < qwen.chat(asked, max_tokens=1).usage.prompt_tokens
    return message.reasoning_content, message.content, reply.usage.prompt_tokens


def command(*arguments):
    line = [sys.executable, "-m", "chiasm", *arguments]
    done = subprocess.run(line, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_ask_prints_reasoning_apart(qwen, folder, expected):
    reasoning, answer, _ = expected
    question = ["ask", qwen.url, "What?", f"--image={folder}/a.png"]
    assert command(*question, *FLAGS) == (0, f"{answer.lstrip()}\n", f"{reasoning.lstrip()}\n")
    status, printed, log = command(*question, "--max-tokens=3")
    assert (status, printed) == (1, "") and "still reasoning after 3 tokens" in log
    status, printed, log = command(*question, "--max-tokens=3", "--no-thinking")
    assert (status, log) == (0, "") and printed.strip()


def test_batch_stores_reasoning_apart(qwen, folder, expected, tmp_path):
    command("batch", qwen.url, folder, "-o", tmp_path / "out.jsonl", "--prompt=What?", *FLAGS)
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["reasoning"], row["text"], row["prompt_tokens"]) == expected


def test_a_pipeline_returns_reasoning_apart(qwen, expected):
    with mock.patch("chiasm.lmdeploy_compat.pipe.PrivateDeployment") as deployment:
        deployment().__enter__().url = qwen.url  # to spare a second deployment
        pipe = chiasm.pipeline("M")
    prompt, settings = ("What?", picture(0)), FIELDS | {"max_new_tokens": 10}
    for found in (pipe(prompt, **settings), joined(list(pipe.stream_infer(prompt, **settings)))):
        assert (found.reasoning_content, found.text, found.input_token_len) == expected
    plain = pipe(prompt, max_new_tokens=3, enable_thinking=False)
    assert plain.text and not plain.reasoning_content
