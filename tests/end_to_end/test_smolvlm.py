"""Real weights and a real photograph, on two ranks that split the heads unevenly."""

import pytest
import skimage.data
import torch
from PIL import Image

from tests.support.pictures import user
from tests.support.reference import Reference
from tests.support.servers import CPU_FLOAT32, serving

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def expected():
    """Messages about a wide strip of a photograph (five tiles), and transformers' answer."""
    cat = Image.fromarray(skimage.data.chelsea()).crop((0, 80, 451, 190))
    messages = [user(cat, "What animal is this, and what colour are its 2 eyes?")]
    reference = Reference(MODEL)
    inputs = reference.inputs(messages)
    with torch.inference_mode():
        ids = reference.model.generate(**inputs, max_new_tokens=24, do_sample=False)[0]
    prompt_tokens = inputs["input_ids"].shape[1]
    text = reference.processor.decode(ids[prompt_tokens:], skip_special_tokens=True)
    return messages, text, prompt_tokens, len(ids)


def test_greedy_answer_is_transformers(expected):
    messages, text, prompt_tokens, total_tokens = expected
    with serving(MODEL, *CPU_FLOAT32, "--tp=2") as server:
        reply = server.chat(messages, max_tokens=24, extra_body={"ignore_eos": False})
    assert "cat" in text.lower()
    assert reply.choices[0].message.content == text
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt_tokens, total_tokens)
