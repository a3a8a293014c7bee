"""A text-only model with real weights, on one rank. test_smolvlm.py runs its decoder on two."""

import pytest
import torch
import transformers

from tests.support.servers import CPU_FLOAT32, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [
    {"role": "user", "content": "Hello! 你好, it's 2024."},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "What is the capital of France?"},
]
pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=60, do_sample=False)[0]
    prompt_tokens = inputs["input_ids"].shape[1]
    return tokenizer.decode(ids[prompt_tokens:], skip_special_tokens=True), prompt_tokens, len(ids)


def test_greedy_answer_is_transformers(expected):
    text, prompt_tokens, total_tokens = expected
    with serving(MODEL, *CPU_FLOAT32) as server:
        reply = server.chat(MESSAGES, max_tokens=60, extra_body={"ignore_eos": False})
    assert "Paris" in text
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt_tokens, total_tokens)
